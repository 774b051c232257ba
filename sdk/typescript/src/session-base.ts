// What every function of a session shares: its name, its generation, and the life of a call.

import type { DescMethod } from "@bufbuild/protobuf";
import { Call, type CallOptions } from "./call.js";
import type { Channel, Init, Response } from "./channel.js";
import { SandboxError, WorkspaceResetError } from "./errors.js";
import { CallState, type Session as SessionInfo, type ToolCall } from "./v1.js";

export class SessionBase {
  /** @internal */
  protected readonly channel: Channel;
  #info: SessionInfo;
  #generation: number;

  /** @internal */
  constructor(channel: Channel, info: SessionInfo, generation = info.generation) {
    this.channel = channel;
    this.#info = info;
    this.#generation = generation;
  }

  /** The session as it was when opened, reset or restored, with its profile and limits. */
  get info(): SessionInfo {
    return this.#info;
  }

  /** The generation of the workspace that requests rely on. */
  get generation(): number {
    return this.#generation;
  }

  /** @internal */
  protected renew(info: SessionInfo): void {
    this.#info = info;
    this.#generation = info.generation;
  }

  /** @internal The fields that every function's request has. */
  protected header(requestId: string) {
    const { org, conversation } = this.#info;
    return { session: { org, conversation, generation: this.#generation }, requestId };
  }

  /** @internal Calls a function that has one response. */
  protected ask<M extends DescMethod>(method: M, fields: Init<M>, options: CallOptions, until = CallState.FINISHED) {
    return this.during(options, (call) => this.askAs(call, call.requestId, method, fields, until));
  }

  /** @internal The same, as a part of `call`. */
  protected askAs<M extends DescMethod>(
    call: Call,
    requestId: string,
    method: M,
    fields: Init<M>,
    until = CallState.FINISHED,
  ) {
    const request = { ...fields, ...this.header(requestId) };
    const send = () => this.channel.call(method, request, call.signal) as Promise<Response<M> & { call?: ToolCall }>;
    return call.answer(send, until);
  }

  /** @internal */
  protected async during<T>(options: CallOptions, work: (call: Call) => Promise<T>): Promise<T> {
    const call = new Call(this.channel, options);
    try {
      return await work(call);
    } catch (error) {
      throw await this.#afterFailure(error, call, options);
    }
  }

  /** @internal */
  protected async *streaming<T>(options: CallOptions, work: (call: Call) => AsyncIterable<T>): AsyncGenerator<T> {
    const call = new Call(this.channel, options);
    try {
      yield* work(call);
    } catch (error) {
      throw await this.#afterFailure(error, call, options);
    }
  }

  async #afterFailure(error: unknown, call: Call, options: CallOptions): Promise<unknown> {
    const { org, conversation } = this.#info;
    if (error instanceof WorkspaceResetError) this.#generation = Number(error.metadata.generation);
    if (error instanceof SandboxError) error.requestId = call.requestId;
    // Only a caller who chose the id can come back for the call.
    else if (!options.requestId) await call.abandon(call.signal?.aborted ? { org, conversation } : undefined);
    return error;
  }
}
