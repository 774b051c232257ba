// What an upload leaves out of a folder: patterns as in .gitignore, and the files that hold them.

import { existsSync } from "node:fs";
import { readFile } from "node:fs/promises";
import { dirname, join, relative, resolve, sep } from "node:path";
import ignore, { type Ignore } from "ignore";

/** The patterns in force in one folder, each set with the folder that it is relative to. The nearest match decides. */
export class Rules {
  constructor(private readonly sets: readonly [folder: string, patterns: Ignore][] = []) {}

  /** The caller's own patterns, in which `./build` means `/build`. */
  static excluding(folder: string, lines: string[]): Rules {
    return new Rules().#with(
      folder,
      lines.map((line) => line.replace(/^\.\//, "/")),
    );
  }

  /** Those from the top of the repository down to the folder's parent. Outside a repository there are none. */
  static async above(folder: string): Promise<Rules> {
    const parents: string[] = [];
    for (let at = folder; !existsSync(join(at, ".git")); at = dirname(at)) {
      if (at === dirname(at)) return new Rules();
      parents.unshift(dirname(at));
    }
    let rules = new Rules();
    for (const parent of parents) rules = await rules.entering(parent);
    return rules;
  }

  ignores(path: string, isFolder: boolean): boolean {
    for (const [folder, patterns] of this.sets) {
      const { ignored, unignored } = patterns.test(relative(folder, path).replaceAll(sep, "/") + (isFolder ? "/" : ""));
      if (ignored || unignored) return ignored;
    }
    return false;
  }

  /** Adds the folder's .gitignore. A repository's top starts afresh, from its info/exclude. */
  async entering(folder: string): Promise<Rules> {
    const own = await textOf(join(folder, ".gitignore"));
    if (!existsSync(join(folder, ".git"))) return own ? this.#with(folder, own) : this;
    return new Rules().#with(folder, `${await textOf(join(await gitFolder(folder), "info/exclude"))}\n${own}`);
  }

  #with(folder: string, patterns: string | string[]): Rules {
    return new Rules([[folder, ignore({ ignorecase: false, allowRelativePaths: true }).add(patterns)], ...this.sets]);
  }
}

/** In a worktree or a submodule, .git is a file that names the real folder. */
async function gitFolder(top: string): Promise<string> {
  const git = resolve(top, (await textOf(join(top, ".git"))).replace(/^gitdir:/, "").trim() || ".git");
  return resolve(git, (await textOf(join(git, "commondir"))).trim());
}

/** It is empty if there is no such file. */
async function textOf(file: string): Promise<string> {
  try {
    return new TextDecoder().decode(await readFile(file));
  } catch (error) {
    if (["ENOENT", "ENOTDIR", "EISDIR"].includes((error as NodeJS.ErrnoException).code ?? "")) return "";
    throw error;
  }
}
