// Chooses and describes the files of an upload, and makes its messages.

import { isUtf8 } from "node:buffer";
import { type BigIntStats, createReadStream } from "node:fs";
import { lstat, readdir, readlink, realpath, stat } from "node:fs/promises";
import { join } from "node:path";
import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Init } from "./channel.js";
import { Rules } from "./ignore.js";
import { FileKind, type FilePartSchema, type Sandbox } from "./v1.js";
import { warn } from "./warn.js";

/** A file's content, or the local file or folder to take it from. */
export type Source = string | Uint8Array | { from: string | URL };

type Part = MessageInitShape<typeof FilePartSchema>;
type Message = Init<typeof Sandbox.method.stageFiles>;

export interface Entry {
  firstPart: Part;
  /** The bytes, or the local file that has them. */
  content?: Uint8Array | string;
}

const CHUNK = 256 << 10;
/** About what a part takes besides its path and its data. */
const PART_BYTES = 64;

/** Lists all there is to send. Each attempt sends this same list, so a time that changes cannot spoil a retry. */
export async function collect(
  files: Record<string, Source>,
  exclude: string[] = [],
  gitignore = false,
): Promise<Entry[]> {
  const entries: Entry[] = [];
  for (const [path, source] of Object.entries(files)) {
    // The API would take it for more data of the file before.
    if (!path) throw new TypeError("a path to stage is empty");
    if (typeof source === "string" || source instanceof Uint8Array) {
      entries.push({ firstPart: { path }, content: typeof source === "string" ? Buffer.from(source) : source });
      continue;
    }
    const local = await realpath(source.from);
    const found = await stat(local, { bigint: true });
    if (found.isFile()) {
      entries.push(await describe(path, local, found));
    } else if (found.isDirectory()) {
      // The top folder may already exist in the workspace, so it keeps its time.
      entries.push({ firstPart: { path, kind: FileKind.DIRECTORY } });
      const ignored = gitignore ? await Rules.above(local) : undefined;
      const tree = walk(path.replace(/\/+$/, ""), local, Rules.excluding(local, exclude), ignored);
      for await (const entry of tree) entries.push(entry);
    } else {
      throw new TypeError(`${local} is neither a regular file nor a folder`);
    }
  }
  return entries;
}

/** The stream of one attempt. Its first message has the fields of `header`. */
export async function* messages(header: Message, entries: Entry[]): AsyncGenerator<Message> {
  yield header;
  let [parts, size]: [Part[], number] = [[], 0];
  for (const entry of entries) {
    for await (const part of partsOf(entry)) {
      parts.push(part);
      size += PART_BYTES + (part.path?.length ?? 0) + (part.linkTarget?.length ?? 0) + (part.data?.length ?? 0);
      if (size < CHUNK) continue;
      yield { parts };
      [parts, size] = [[], 0];
    }
  }
  yield { parts, complete: true };
}

/** `above` has the rules of the .gitignore files above `folder`, unless such files do not count. */
async function* walk(path: string, folder: string, excluded: Rules, above?: Rules): AsyncGenerator<Entry> {
  const ignored = await above?.entering(folder);
  for (const rawName of (await readdir(folder, "buffer")).sort(Buffer.compare)) {
    const name = rawName.toString();
    const local = join(folder, name);
    const found = await lstat(Buffer.concat([Buffer.from(`${folder}/`), rawName]), { bigint: true });
    // Git never ignores its own files: a pattern such as `tags` or `logs` would damage the repository.
    const ignoredHere = name === ".git" ? undefined : ignored;
    if (excluded.ignores(local, found.isDirectory()) || ignoredHere?.ignores(local, found.isDirectory())) continue;
    if (!(found.isDirectory() || found.isFile() || found.isSymbolicLink())) {
      warn(`skipped ${JSON.stringify(local)}: it is a socket, a FIFO or a device`);
      continue;
    }
    yield await describe(`${path}/${utf8(rawName, local)}`, local, found);
    if (found.isDirectory()) yield* walk(`${path}/${name}`, local, excluded, ignoredHere);
  }
}

async function describe(path: string, local: string, found: BigIntStats): Promise<Entry> {
  if (found.isSymbolicLink()) {
    return { firstPart: { path, kind: FileKind.SYMLINK, linkTarget: utf8(await readlink(local, "buffer"), local) } };
  }
  const second = 1_000_000_000n;
  const nanos = ((found.mtimeNs % second) + second) % second;
  const modifyTime = { seconds: (found.mtimeNs - nanos) / second, nanos: Number(nanos) };
  if (found.isDirectory()) return { firstPart: { path, kind: FileKind.DIRECTORY, modifyTime } };
  return { firstPart: { path, mode: Number(found.mode) & 0o777, modifyTime }, content: local };
}

function utf8(name: Buffer, local: string): string {
  if (isUtf8(name)) return name.toString();
  throw new TypeError(
    `the name or link target of ${JSON.stringify(local)} is not UTF-8; exclude it, or stage an archive of it`,
  );
}

async function* partsOf({ firstPart, content }: Entry): AsyncGenerator<Part> {
  yield firstPart;
  if (typeof content === "string") {
    for await (const data of createReadStream(content, { highWaterMark: CHUNK })) yield { data };
  } else if (content) {
    for (let start = 0; start < content.length; start += CHUNK) yield { data: content.subarray(start, start + CHUNK) };
  }
}
