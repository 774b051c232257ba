// The life of one tool call: its request id, its wait for approval, and its events across broken streams.

import { createHash, randomUUID } from "node:crypto";
import { create, equals } from "@bufbuild/protobuf";
import { type Duration, durationFromMs } from "@bufbuild/protobuf/wkt";
import { type Channel, gather, type Init } from "./channel.js";
import { ApprovalPendingError, SandboxError } from "./errors.js";
import { Result } from "./result.js";
import { fromCall, unavailable } from "./status.js";
import {
  CallState,
  Outcome,
  type Output,
  OutputStream,
  Sandbox,
  type ToolCall,
  ToolCallSchema,
  ToolCalls,
} from "./v1.js";

export interface Abortable {
  signal?: AbortSignal;
}

export interface CallOptions {
  /** With that of an earlier request, this gets that request's result, and does not act again. */
  requestId?: string;
  /** If it is false, a call that needs approval throws `ApprovalPendingError`. */
  wait?: boolean;
  /** Aborting cancels the call, unless you chose its `requestId` and so can come back for it. */
  signal?: AbortSignal;
}

export interface Offsets {
  stdoutOffset?: number;
  stderrOffset?: number;
}

const CANCEL_MS = 10_000;
const RAN_TO_AN_END = [Outcome.EXITED, Outcome.SIGNALED, Outcome.TIMED_OUT, Outcome.OUT_OF_MEMORY];

export class Call {
  readonly requestId: string;
  readonly signal?: AbortSignal;
  record = create(ToolCallSchema);
  readonly #channel: Channel;
  readonly #waits: boolean;

  constructor(channel: Channel, { requestId, wait = true, signal }: CallOptions) {
    this.requestId = requestId || randomUUID();
    this.signal = signal;
    this.#channel = channel;
    this.#waits = wait;
  }

  /** One that follows an existing call from its start. */
  static knownAs(channel: Channel, id: string, signal?: AbortSignal): Call {
    const call = new Call(channel, { signal });
    call.record.id = id;
    return call;
  }

  /** The id of a further request that serves this one, the same in each repeat. */
  derivedId(purpose: string): string {
    return createHash("sha256").update(`${purpose} ${this.requestId}`).digest("hex").slice(0, 32);
  }

  /** Calls a function other than a command. If it has to wait, repeats the request when it reaches `until`. */
  async answer<A extends { call?: ToolCall }>(
    send: () => Promise<A>,
    until = CallState.FINISHED,
  ): Promise<A & { call: ToolCall }> {
    for (;;) {
      const answer = await send();
      const call = present(answer.call);
      if (!this.mustWait(call)) return { ...answer, call };
      await this.waitFor(until);
    }
  }

  mustWait(record: ToolCall): boolean {
    const isWaiting = record.state === CallState.PENDING || record.state === CallState.QUEUED;
    if (isWaiting) this.#note(record);
    return isWaiting;
  }

  /** Waits for a state or any later one, and throws the call's error if it has failed. */
  async waitFor(state: CallState): Promise<void> {
    for await (const _ of this.follow()) if (this.record.state >= state) break;
    if (this.record.error) throw fromCall(this.record);
  }

  /** Yields each state, and each byte of output once, until `record` is the finished call. */
  async *follow(start?: Init<typeof Sandbox.method.runCommand>, from: Offsets = {}): AsyncGenerator<Output | ToolCall> {
    const offsets = { stdoutOffset: BigInt(from.stdoutOffset ?? 0), stderrOffset: BigInt(from.stderrOffset ?? 0) };
    const outage = this.#channel.outage(this.signal);
    while (!this.#isFinished()) {
      const events =
        start && !this.record.id
          ? this.#channel.attempt(Sandbox.method.runCommand, start, this.signal)
          : this.#channel.attempt(ToolCalls.method.watchToolCall, { id: this.record.id, ...offsets }, this.signal);
      try {
        for await (const { event } of events) {
          outage.end();
          if (event.case === "output") {
            const { stream, offset, data } = event.value;
            offsets[stream === OutputStream.STDOUT ? "stdoutOffset" : "stderrOffset"] = offset + BigInt(data.length);
          } else if (event.case === "call" && !equals(ToolCallSchema, event.value, this.record)) {
            this.#note(event.value);
          } else continue;
          yield event.value;
        }
        throw unavailable("the stream ended before the call did");
      } catch (error) {
        this.signal?.throwIfAborted();
        if (!this.#isFinished()) await outage.waitOrThrow(error);
      }
    }
  }

  /** That of a finished command, or else it throws the error for how that ended. */
  result(output: Output[]): Result {
    const result = new Result(this.record, output);
    if (RAN_TO_AN_END.includes(this.record.outcome)) return result;
    const error = fromCall(this.record);
    throw Object.assign(error, { result: error.started ? result : undefined });
  }

  /** Cancels it if it is unfinished, in one attempt. With no answer yet, that needs its session. */
  async abandon(unansweredIn?: { org: string; conversation: string }): Promise<void> {
    const { id } = this.record;
    const request = id ? { id } : unansweredIn && { ...unansweredIn, requestId: this.requestId };
    if (!request || this.#isFinished()) return;
    const cancelling = this.#channel.attempt(ToolCalls.method.cancelToolCall, request, AbortSignal.timeout(CANCEL_MS));
    const [record] = await gather(cancelling).catch(() => []);
    this.record = record ?? this.record;
  }

  #isFinished(): boolean {
    return this.record.state === CallState.FINISHED;
  }

  #note(record: ToolCall): void {
    this.record = record;
    if (record.state !== CallState.PENDING || this.#waits) return;
    const metadata = {
      recoverable: "true",
      retry: "same_id",
      advice: "Wait for an approver's decision.",
      call_id: record.id,
    };
    const pending = new ApprovalPendingError(`${record.function} needs approval, as call ${record.id}`, metadata);
    throw Object.assign(pending, { call: record });
  }
}

/** The record with every page of its files, or only with those that a review leads with. All are of one review. */
export async function getCall(
  channel: Channel,
  id: string,
  allFiles: boolean,
  signal?: AbortSignal,
): Promise<ToolCall> {
  const call = await channel.call(ToolCalls.method.getToolCall, { id }, signal);
  const wanted = allFiles || !call.review?.revision ? call.fileCount : call.review.leadingFileCount;
  while (call.nextFilePageToken && call.files.length < wanted) {
    const page = await channel.call(
      ToolCalls.method.getToolCall,
      { id, filePageToken: call.nextFilePageToken },
      signal,
    );
    if (page.review?.digest !== call.review?.digest) return getCall(channel, id, allFiles, signal);
    call.files.push(...page.files);
    call.nextFilePageToken = page.nextFilePageToken;
  }
  if (wanted < call.files.length) {
    call.files.length = wanted;
    call.nextFilePageToken = String(wanted);
  }
  return call;
}

/** A field that the API promises, although protobuf makes every message optional. */
export function present<T>(value: T | undefined): T {
  if (value === undefined) throw new SandboxError("the daemon's answer lacks a field");
  return value;
}

/** Stops waiting for `work` once the signal is aborted. */
export function unlessAborted<T>(work: T | Promise<T>, signal?: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal?.reason);
    if (signal?.aborted) abort();
    signal?.addEventListener("abort", abort);
    Promise.resolve(work)
      .then(resolve, reject)
      .finally(() => signal?.removeEventListener("abort", abort));
  });
}

export function span(milliseconds?: number): Duration | undefined {
  return milliseconds === undefined ? undefined : durationFromMs(milliseconds);
}

export function listOf(items: string | readonly string[] = []): string[] {
  return typeof items === "string" ? [items] : [...items];
}
