// A local port whose connections lead to a port in the sandbox.

import type { AddressInfo, Server, Socket } from "node:net";
import { pipeline } from "node:stream/promises";
import { Call } from "./call.js";
import type { Channel, Init } from "./channel.js";
import { CancelledError, SandboxError } from "./errors.js";
import { CallState, Sandbox } from "./v1.js";
import { warn } from "./warn.js";

type Message = Init<typeof Sandbox.method.forwardPort>;

/** From `Session.forward`. Whoever reaches `address` reaches the server, until its call ends or it or its client is closed. */
export class Forward implements AsyncDisposable {
  readonly address: readonly [host: string, port: number];
  readonly #channel: Channel;
  readonly #call: Call;
  readonly #listener: Server;

  /** @internal */
  constructor(channel: Channel, call: Call, first: Message, listener: Server) {
    const { address, port } = listener.address() as AddressInfo;
    this.address = [address, port];
    this.#channel = channel;
    this.#call = call;
    this.#listener = listener.removeAllListeners("connection").on("connection", (it) => carry(channel, first, it));
    channel.dependants.add(this);
    const close = () => this.close();
    Call.knownAs(channel, call.record.id).waitFor(CallState.FINISHED).then(close, close);
  }

  /** Stops listening, and cancels the call, which closes its connections. */
  async close(): Promise<void> {
    this.#listener.close();
    await this.#call.abandon();
    this.#channel.dependants.delete(this);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

async function carry(channel: Channel, first: Message, socket: Socket): Promise<void> {
  const closed = new AbortController();
  socket.once("close", () => closed.abort());
  async function* inbound(): AsyncGenerator<Message> {
    yield first;
    for await (const data of socket.iterator({ destroyOnReturn: false })) yield { data };
  }
  async function* outbound(): AsyncGenerator<Uint8Array> {
    for await (const { data } of channel.attempt(Sandbox.method.forwardPort, inbound, closed.signal)) yield data;
  }
  try {
    await pipeline(outbound, socket);
  } catch (error) {
    // It is no error if the local client hangs up.
    if (error instanceof SandboxError && !(error instanceof CancelledError))
      warn(`a forwarded connection ended: ${error.message}`);
  } finally {
    socket.destroy();
  }
}
