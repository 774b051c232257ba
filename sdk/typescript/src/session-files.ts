// A session's functions for files and artifacts.

import { type Call, type CallOptions, getCall, listOf, present } from "./call.js";
import { gather, type Init } from "./channel.js";
import { type Attempt, chunks, save } from "./download.js";
import { FunctionDisabledError, IsADirectoryError, PartialPublishError } from "./errors.js";
import { SessionBase } from "./session-base.js";
import { collect, type Entry, messages, type Source } from "./upload.js";
import { type Artifact, type File, Sandbox } from "./v1.js";

export interface StageOptions extends CallOptions {
  /** What to leave out of each folder, as patterns in a .gitignore at its top. */
  exclude?: string | readonly string[];
  /** Also leaves out what git ignores. */
  gitignore?: boolean;
  /** Writes a file whose workspace path is a link to that link's target. */
  followLinks?: boolean;
}

export interface ReadOptions extends CallOptions {
  offset?: number;
  length?: number;
}

type Recursive = CallOptions & { recursive?: boolean };
type Reading = Init<typeof Sandbox.method.readFile>;

export class FileFunctions extends SessionBase {
  /** Copies files in. Each key is a workspace path; its value is the content, or `{ from }` a local file or folder. */
  async stage(files: Record<string, Source>, options: StageOptions = {}): Promise<void> {
    const entries = await collect(files, listOf(options.exclude), options.gitignore);
    await this.during(options, (call) => this.stageAs(call, call.requestId, entries, options.followLinks));
  }

  /** The bytes of a file, or of a range of it. */
  async read(path: string, options: ReadOptions = {}): Promise<Buffer> {
    return Buffer.concat(await gather(this.stream(path, options)));
  }

  /** The same, in chunks. They are checked against their digest at the end, which may throw `FileChangedError`. */
  stream(path: string, options: ReadOptions = {}): AsyncGenerator<Buffer> {
    const length = options.length === undefined ? undefined : BigInt(options.length);
    return this.#stream({ path, offset: BigInt(options.offset ?? 0), length }, options);
  }

  /** The lines beneath `path` that match a regular expression, each as PATH:NUMBER:TEXT. */
  async search(pattern: string, options: CallOptions & { path?: string; glob?: string } = {}): Promise<string> {
    const { path = ".", glob } = options;
    return Buffer.concat(await gather(this.#stream({ path, search: { pattern, glob } }, options))).toString();
  }

  /** Copies a file out to a local path, which changes only once all of it has arrived; or, if `recursive`, a folder. */
  fetch(path: string, destination: string, options: Recursive = {}): Promise<void> {
    return this.during(options, async (call) => {
      const fetchAs = (id: string, recursive?: boolean) =>
        save(this.channel, call, this.#readingFile(call, id, { path, recursive }), destination);
      try {
        await fetchAs(call.requestId, options.recursive);
      } catch (refusal) {
        if (!(options.recursive && refusal instanceof FunctionDisabledError)) throw refusal;
        // An agent that may not list files can still read one.
        await fetchAs(call.derivedId("one file")).catch((error) => {
          throw error instanceof IsADirectoryError ? refusal : error;
        });
      }
    });
  }

  /** Yields a folder's entries by name. */
  async *files(path = "", options: Recursive = {}): AsyncGenerator<File> {
    const { recursive } = options;
    const pages = this.#pages(options, (call, id, pageToken) =>
      this.askAs(call, id, Sandbox.method.listFiles, { path, recursive, pageToken }),
    );
    for await (const page of pages) yield* page.files;
  }

  /** Renames a file, link or folder. */
  async move(path: string, destination: string, options: CallOptions & { overwrite?: boolean } = {}): Promise<void> {
    await this.ask(Sandbox.method.moveFile, { path, destination, overwrite: options.overwrite }, options);
  }

  /** Removes a file, link or folder. */
  async remove(path: string, options: Recursive = {}): Promise<void> {
    await this.ask(Sandbox.method.removeFile, { path, recursive: options.recursive }, options);
  }

  /** Releases copies of files and folders as artifacts, which outlive the workspace. */
  async publish(paths: string | readonly string[], options: CallOptions = {}): Promise<Artifact[]> {
    try {
      const { call } = await this.ask(Sandbox.method.publishFiles, { paths: listOf(paths) }, options);
      return call.published.map((file) => present(file.artifact));
    } catch (error) {
      if (error instanceof PartialPublishError)
        error.call = await getCall(this.channel, present(error.metadata.call_id), true);
      throw error;
    }
  }

  /** Yields what the conversation has published, newest first. */
  async *artifacts(options: CallOptions = {}): AsyncGenerator<Artifact> {
    const pages = this.#pages(options, (call, id, pageToken) =>
      this.askAs(call, id, Sandbox.method.listArtifacts, { pageToken }),
    );
    for await (const page of pages) yield* page.artifacts;
  }

  /** The bytes that were published. */
  async readArtifact(id: string, options: CallOptions = {}): Promise<Buffer> {
    return Buffer.concat(await gather(this.streamArtifact(id, options)));
  }

  /** The same, in chunks. */
  streamArtifact(id: string, options: CallOptions = {}): AsyncGenerator<Buffer> {
    return this.streaming(options, (call) => chunks(this.channel, call, this.#readingArtifact(call, id)));
  }

  /** Copies an artifact to a local path, which changes only once all of it has arrived. */
  fetchArtifact(id: string, destination: string, options: CallOptions = {}): Promise<void> {
    return this.during(options, (call) => save(this.channel, call, this.#readingArtifact(call, id), destination));
  }

  /** @internal */
  protected async stageAs(call: Call, requestId: string, entries: Entry[], followLinks = false): Promise<void> {
    const header = { ...this.header(requestId), followLinks };
    await call.answer(() => this.channel.call(Sandbox.method.stageFiles, () => messages(header, entries), call.signal));
  }

  #stream(reading: Reading, options: CallOptions): AsyncGenerator<Buffer> {
    return this.streaming(options, (call) =>
      chunks(this.channel, call, this.#readingFile(call, call.requestId, reading)),
    );
  }

  #readingFile(call: Call, requestId: string, reading: Reading): Attempt {
    const request = { ...reading, ...this.header(requestId) } as Reading;
    return () => this.channel.attempt(Sandbox.method.readFile, request, call.signal);
  }

  #readingArtifact(call: Call, id: string): Attempt {
    const request = { id, ...this.header(call.requestId) };
    return () => this.channel.attempt(Sandbox.method.readArtifact, request, call.signal);
  }

  /** Each page is a call of its own. */
  #pages<P extends { nextPageToken: string }>(
    options: CallOptions,
    ask: (call: Call, requestId: string, pageToken: string) => Promise<P>,
  ): AsyncGenerator<P> {
    return this.streaming(options, async function* (call) {
      let page = await ask(call, call.requestId, "");
      for (; page.nextPageToken; page = await ask(call, call.derivedId(page.nextPageToken), page.nextPageToken))
        yield page;
      yield page;
    });
  }
}
