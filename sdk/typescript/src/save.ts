// Saves a file or a folder that comes from a workspace, whose content is not trusted.

import { createHash, randomUUID } from "node:crypto";
import { type FileHandle, lstat, mkdir, open, realpath, rename, rm, symlink, unlink, utimes } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { SandboxError } from "./errors.js";
import { damaged } from "./status.js";
import { type File, FileKind, type FolderPart, type ReadFileResponse } from "./v1.js";
import { warn } from "./warn.js";

export interface Writer {
  write(response: ReadFileResponse): Promise<void>;
  finish(): Promise<void>;
  /** Removes a file that has not arrived whole. */
  discard(): Promise<void>;
}

export async function writerFor(file: File, local: string): Promise<Writer> {
  if (file.kind === FileKind.DIRECTORY) {
    await mkdir(local, { recursive: true });
    return new FolderWriter(file, await realpath(local));
  }
  const partial = await PartialFile.create(file, local, 0o666);
  let expected = "";
  return {
    write({ data, sha256 }) {
      expected = sha256;
      return partial.write(data);
    },
    finish: () => partial.keep(expected),
    discard: () => partial.discard(),
  };
}

/** A local file that takes its name only once it is complete. */
class PartialFile {
  readonly #digest = createHash("sha256");

  private constructor(
    readonly file: File,
    private readonly local: string,
    private readonly temporary: string,
    private readonly handle: FileHandle,
  ) {}

  static async create(file: File, local: string, mode: number): Promise<PartialFile> {
    const temporary = join(dirname(local), `.sandboxd-${randomUUID()}`);
    return new PartialFile(file, local, temporary, await open(temporary, "ax", mode));
  }

  write(data: Uint8Array): Promise<void> {
    this.#digest.update(data);
    return this.handle.appendFile(data);
  }

  async keep(sha256: string): Promise<void> {
    await this.handle.close();
    if (sha256 !== this.#digest.digest("hex")) throw damaged(this.file.path);
    await setTime(this.temporary, this.file);
    await rename(this.temporary, this.local);
  }

  async discard(): Promise<void> {
    await this.handle.close();
    await rm(this.temporary, { force: true });
  }
}

/** Writes only in real folders that it has made or checked itself, so never through a link. */
class FolderWriter implements Writer {
  readonly #remoteTop: string;
  /** The local path of each folder so far, by its path in the workspace. */
  readonly #folders: Map<string, string>;
  readonly #folderTimes: [string, File][] = [];
  readonly #notes: string[] = [];
  #current?: PartialFile;

  constructor(top: File, local: string) {
    this.#remoteTop = top.path.replace(/\/+$/, "");
    this.#folders = new Map([[this.#remoteTop, local]]);
  }

  async write({ parts }: ReadFileResponse): Promise<void> {
    for (const part of parts) await this.#writePart(part);
  }

  /** A folder's time is set last, since each new entry changes it. Notes come last, so a retry repeats none. */
  async finish(): Promise<void> {
    this.#checkBetweenFiles();
    for (const [local, folder] of this.#folderTimes) await setTime(local, folder);
    for (const note of this.#notes) warn(note);
  }

  async discard(): Promise<void> {
    await this.#current?.discard();
  }

  async #writePart({ file, data, sha256 }: FolderPart): Promise<void> {
    if (file) await this.#begin(file);
    await this.#current?.write(data);
    if (!sha256) return;
    await this.#current?.keep(sha256);
    this.#current = undefined;
  }

  #checkBetweenFiles(): void {
    if (this.#current) throw damaged(this.#current.file.path);
  }

  async #begin(file: File): Promise<void> {
    this.#checkBetweenFiles();
    if (file.lossyPath) return this.#skip(file, "its name is not UTF-8");
    const cut = file.path.lastIndexOf("/");
    const [parent, name] = [file.path.slice(0, cut), file.path.slice(cut + 1)];
    const folder = this.#folders.get(parent);
    if (!folder || !isPlainName(name)) {
      throw new SandboxError(`the daemon sent a path outside the folder: ${JSON.stringify(file.path)}`);
    }
    const local = join(folder, name);
    if (file.kind === FileKind.FILE) {
      this.#current = await PartialFile.create(file, local, file.mode & 0o755);
    } else if (file.kind === FileKind.DIRECTORY) {
      if ((await lstat(local).catch(() => undefined))?.isSymbolicLink()) await unlink(local);
      await mkdir(local, { recursive: true });
      this.#folders.set(file.path, local);
      this.#folderTimes.push([local, file]);
    } else if (file.kind !== FileKind.SYMLINK) {
      this.#skip(file, "it is a socket, a FIFO or a device");
    } else if (staysInside(file.linkTarget, parent.slice(this.#remoteTop.length).split("/").length - 1)) {
      await rm(local, { force: true });
      await symlink(file.linkTarget, local);
    } else {
      this.#skip(file, "it is a link that may lead out of the folder");
    }
  }

  #skip(file: File, why: string): void {
    this.#notes.push(`skipped ${JSON.stringify(file.path)}: ${why}`);
  }
}

/**
 * Whether a link, `depth` folders below the top, climbs no higher than the top and then only descends.
 * A `..` after a name could follow another link, and so lead anywhere.
 */
function staysInside(target: string, depth: number): boolean {
  const names = target.split("/").filter((name) => name && name !== ".");
  const climbs = names.lastIndexOf("..") + 1;
  const isInOrder = names.every((name, at) => (at < climbs ? name === ".." : isPlainName(name)));
  return !target.startsWith("/") && climbs <= depth && isInOrder;
}

/** False for what holds a separator or a drive of this system too. */
function isPlainName(name: string): boolean {
  return !["", ".", ".."].includes(name) && basename(name) === name;
}

async function setTime(local: string, { modifyTime }: File): Promise<void> {
  // Node takes a negative number for the present, and a negative string for what it says.
  // It rounds down to the microsecond, so half of one is added.
  if (modifyTime) await utimes(local, new Date(), String(Number(modifyTime.seconds) + (modifyTime.nanos + 500) / 1e9));
}
