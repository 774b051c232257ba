// RPCs to one daemon: the token, typed messages, errors, and reconnecting.

import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import {
  create,
  type DescMethod,
  fromBinary,
  type MessageInitShape,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import { type Client, type ClientDuplexStream, Metadata, type StatusObject } from "@grpc/grpc-js";
import { InterruptedError, UnavailableError } from "./errors.js";
import { fromRpc, unavailable } from "./status.js";

export type Init<M extends DescMethod> = MessageInitShape<M["input"]>;
export type Response<M extends DescMethod> = MessageShape<M["output"]>;
/** One message, or what makes a stream of them anew for each attempt. */
export type Request<M extends DescMethod> = Init<M> | (() => AsyncIterable<Init<M>> | Iterable<Init<M>>);

export class Channel {
  /** What must be closed while the connection still works. */
  readonly dependants = new Set<{ close(): Promise<void> }>();
  readonly #grpc: Client;
  readonly #metadata = new Metadata();
  readonly #open = new Set<() => void>();
  readonly #reconnectTimeoutMs: number;
  #hasAnswered = false;
  #isClosed = false;

  /** @internal */
  constructor(grpc: Client, token: string, reconnectTimeoutMs: number) {
    this.#grpc = grpc;
    this.#reconnectTimeoutMs = reconnectTimeoutMs;
    if (token) this.#metadata.set("authorization", `Bearer ${token}`);
  }

  async close(): Promise<void> {
    await Promise.all([...this.dependants].map((it) => it.close()));
    this.#isClosed = true;
    for (const cancel of this.#open) cancel();
    this.#grpc.close();
  }

  /** The responses of one RPC of any kind. Leaving the loop cancels it. */
  async *attempt<M extends DescMethod>(
    method: M,
    request: Request<M>,
    signal?: AbortSignal,
  ): AsyncGenerator<Response<M>> {
    signal?.throwIfAborted();
    if (this.#isClosed) throw unavailable("the client is closed");
    const path = `/${method.parent.typeName}/${method.name}`;
    const same = (bytes: Buffer) => bytes;
    const rpc = this.#grpc.makeBidiStreamRequest(path, same, same, this.#metadata.clone());
    const ended = new AbortController();
    const cancel = () => rpc.cancel();
    rpc.on("error", () => {}).on("status", () => ended.abort());
    this.#open.add(cancel);
    signal?.addEventListener("abort", cancel);

    let failure: unknown;
    send(rpc, method, request, ended.signal).catch((error) => {
      if (!ended.signal.aborted) failure = error;
      cancel();
    });
    try {
      for await (const bytes of rpc) {
        this.#hasAnswered = true;
        signal?.throwIfAborted();
        yield fromBinary(method.output, bytes) as Response<M>;
      }
    } catch (error) {
      signal?.throwIfAborted();
      throw failure ?? (isStatus(error) ? fromRpc(error) : error);
    } finally {
      this.#open.delete(cancel);
      signal?.removeEventListener("abort", cancel);
      cancel();
    }
  }

  /** The response of an RPC that has one, and that is safe to repeat. */
  async call<M extends DescMethod>(method: M, request: Request<M>, signal?: AbortSignal): Promise<Response<M>> {
    const [response] = await this.collect(method, request, signal);
    if (!response) throw unavailable("the answer was empty");
    return response;
  }

  /** All the responses of an RPC that is safe to repeat. */
  collect<M extends DescMethod>(method: M, request: Request<M>, signal?: AbortSignal): Promise<Response<M>[]> {
    return this.outage(signal).retry(() => gather(this.attempt(method, request, signal)));
  }

  /** Each page of a listing. One is asked for once the one before has been used up. */
  async *pages<M extends DescMethod>(method: M, request: Init<M>, signal?: AbortSignal): AsyncGenerator<Response<M>> {
    let pageToken = "";
    do {
      const page = await this.call(method, { ...request, pageToken }, signal);
      yield page;
      pageToken = "nextPageToken" in page ? String(page.nextPageToken) : "";
    } while (pageToken);
  }

  outage(signal?: AbortSignal): Outage {
    // A daemon that has never answered is more likely a wrong address than a restart.
    return new Outage(() => this.#hasAnswered && !this.#isClosed, this.#reconnectTimeoutMs, signal);
  }
}

/** Paces the attempts of one operation while the daemon is away. */
class Outage {
  #deadline?: number;
  #delay = 50;

  constructor(
    private readonly expectsDaemon: () => boolean,
    private readonly timeoutMs: number,
    private readonly signal?: AbortSignal,
  ) {}

  end(): void {
    this.#deadline = undefined;
    this.#delay = 50;
  }

  async waitOrThrow(error: unknown): Promise<void> {
    const isStopping = error instanceof InterruptedError && error.retry === "same_id" && !error.call;
    const isAway = error instanceof UnavailableError && this.expectsDaemon();
    this.#deadline ??= performance.now() + this.timeoutMs;
    if (!(isStopping || isAway) || performance.now() >= this.#deadline) throw error;
    const pause = this.#delay * (0.5 + Math.random() / 2);
    await sleep(pause, undefined, { signal: this.signal }).catch(() => this.signal?.throwIfAborted());
    this.#delay = Math.min(this.#delay * 2, 1000);
  }

  async retry<T>(attempt: () => Promise<T>): Promise<T> {
    for (;;) {
      try {
        return await attempt();
      } catch (error) {
        await this.waitOrThrow(error);
      }
    }
  }
}

export async function gather<T>(items: AsyncIterable<T> | Iterable<T>): Promise<T[]> {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}

async function send<M extends DescMethod>(
  rpc: ClientDuplexStream<Buffer, Buffer>,
  method: M,
  request: Request<M>,
  ended: AbortSignal,
): Promise<void> {
  for await (const message of typeof request === "function" ? request() : [request]) {
    const bytes = toBinary(method.input, create(method.input, message));
    if (ended.aborted) return;
    if (!rpc.write(Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length)))
      await once(rpc, "drain", { signal: ended });
  }
  rpc.end();
}

function isStatus(error: unknown): error is StatusObject {
  return error instanceof Error && "metadata" in error && error.metadata instanceof Metadata;
}
