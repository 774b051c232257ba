// A handle on a command that has been asked for, which any process can get again from its id.

import { isMessage } from "@bufbuild/protobuf";
import { type Abortable, Call, getCall, type Offsets, unlessAborted } from "./call.js";
import { type Channel, gather } from "./channel.js";
import { nameOf, type Result } from "./result.js";
import {
  CallState,
  type Output as Chunk,
  OutputSchema,
  OutputStream,
  Sandbox,
  type ToolCall,
  ToolCalls,
} from "./v1.js";

export type State = "pending" | "queued" | "running" | "finished";

/** Exact bytes of a command's output. A chunk may end inside a character. */
export interface Output {
  stream: "stdout" | "stderr";
  data: Buffer;
  /** Of `data` in its stream. */
  offset: number;
  /** How many bytes just before it were dropped. */
  skipped: number;
}

const CHUNK = 1 << 20;

/** From `Session.start` or `Client.attach`. The command does not depend on it, but disposing of it cancels that. */
export class Command implements AsyncDisposable {
  /** Keep this to `attach` later. */
  readonly id: string;
  readonly #channel: Channel;
  #call: ToolCall;
  #lastWrite: Promise<unknown> = Promise.resolve();

  /** @internal */
  constructor(channel: Channel, call: ToolCall) {
    this.id = call.id;
    this.#channel = channel;
    this.#call = call;
  }

  /** Its record, as this handle last saw it. */
  get call(): ToolCall {
    return this.#call;
  }

  /** Asks the daemon, and brings `call` up to date. */
  async state({ signal }: Abortable = {}): Promise<State> {
    this.#call = await getCall(this.#channel, this.id, false, signal);
    return nameOf(CallState, this.#call.state) as State;
  }

  /** Yields its record at each change, and its output, which has `data`. The finished record comes last. */
  async *events(options: Offsets & Abortable = {}): AsyncGenerator<Output | ToolCall> {
    for await (const event of Call.knownAs(this.#channel, this.id, options.signal).follow(undefined, options)) {
      if (!isChunk(event)) this.#call = event;
      yield isChunk(event) ? outputOf(event) : event;
    }
  }

  /** Yields its output until it has finished, however that is. `wait` then says how. */
  async *output(options: Offsets & Abortable = {}): AsyncGenerator<Output> {
    for await (const event of this.events(options)) if ("data" in event) yield event;
  }

  /** Returns or throws what `run` would. Aborting ends only the wait. */
  async wait({ signal }: Abortable = {}): Promise<Result> {
    const watcher = Call.knownAs(this.#channel, this.id, signal);
    const events = await gather(watcher.follow());
    this.#call = watcher.record;
    return watcher.result(events.filter(isChunk));
  }

  /** Sends input to a command that has open stdin or a terminal. It waits until the command has started. */
  write(input: Uint8Array | string, { signal }: Abortable = {}): Promise<void> {
    const data = Buffer.from(input);
    return this.#inTurn(signal, async () => {
      // With offsets, a repeat after a broken connection writes nothing twice.
      const { offset } = await this.#channel.call(Sandbox.method.writeStdin, { id: this.id }, signal);
      for (let start = 0; start < data.length; start += CHUNK) {
        const request = { id: this.id, offset: offset + BigInt(start), data: data.subarray(start, start + CHUNK) };
        await this.#channel.call(Sandbox.method.writeStdin, request, signal);
      }
    });
  }

  /** Waits as `write` does. On a terminal, this types Ctrl-D. */
  async closeStdin({ signal }: Abortable = {}): Promise<void> {
    await this.#inTurn(signal, () => this.#channel.call(Sandbox.method.writeStdin, { id: this.id, eof: true }, signal));
  }

  /** Signals its processes by Linux's number, once it has started. To stop one that may be pending, use `cancel`. */
  async signal(number: number, { signal }: Abortable = {}): Promise<void> {
    await this.#channel.call(Sandbox.method.signalCommand, { id: this.id, signal: number }, signal);
  }

  /** Resizes its terminal. */
  async resize(rows: number, columns: number, { signal }: Abortable = {}): Promise<void> {
    await this.#channel.call(Sandbox.method.resizeTerminal, { id: this.id, size: { rows, columns } }, signal);
  }

  /** Ends it in any state, and kills all that it started. */
  async cancel({ signal }: Abortable = {}): Promise<void> {
    this.#call = await this.#channel.call(ToolCalls.method.cancelToolCall, { id: this.id }, signal);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.cancel();
  }

  #inTurn<T>(signal: AbortSignal | undefined, write: () => Promise<T>): Promise<T> {
    const written = this.#lastWrite.then(write);
    this.#lastWrite = written.catch(() => {});
    return unlessAborted(written, signal);
  }
}

export function isChunk(event: Chunk | ToolCall): event is Chunk {
  return isMessage(event, OutputSchema);
}

export function outputOf({ stream, data, offset, skipped }: Chunk): Output {
  const name = stream === OutputStream.STDOUT ? "stdout" : "stderr";
  return { stream: name, data: Buffer.from(data), offset: Number(offset), skipped: Number(skipped) };
}
