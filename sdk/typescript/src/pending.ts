// Follows the calls that wait for a decision, across broken streams.

import { type Abortable, getCall } from "./call.js";
import type { Channel } from "./channel.js";
import { CallNotFoundError } from "./errors.js";
import { unavailable } from "./status.js";
import { CallState, type ToolCall, ToolCalls } from "./v1.js";

export interface WatchOptions extends Abortable {
  org?: string;
  conversation?: string;
  /** If it is false, a command has only the files that need a look. */
  allFiles?: boolean;
  /** Also yields each call once it has stopped waiting. */
  settled?: boolean;
}

export async function* watchPending(channel: Channel, options: WatchOptions): AsyncGenerator<ToolCall> {
  const { org, conversation, allFiles = true, settled, signal } = options;
  /** The digest that each call was last yielded with. */
  const shown = new Map<string, string | undefined>();
  const isNews = (call: ToolCall) => call.state === CallState.PENDING && shown.get(call.id) !== call.review?.digest;
  const hasSettled = (call: ToolCall) => call.state !== CallState.PENDING && shown.delete(call.id);
  const unlessGone = (error: unknown) => (error instanceof CallNotFoundError ? undefined : Promise.reject(error));
  for (;;) {
    // The stream may stay silent, so another RPC has to show that the daemon is there.
    await channel.call(ToolCalls.method.listToolCalls, { org, pageSize: 1 }, signal);
    try {
      const request = { org, conversation, knownIds: settled ? [...shown.keys()] : [] };
      for await (const change of channel.attempt(ToolCalls.method.watchPending, request, signal)) {
        if (hasSettled(change) && settled) yield change;
        const call = isNews(change) && (await getCall(channel, change.id, allFiles, signal).catch(unlessGone));
        if (!call || !isNews(call)) continue;
        shown.set(call.id, call.review?.digest);
        yield call;
      }
      throw unavailable("the stream ended");
    } catch (error) {
      await channel.outage(signal).waitOrThrow(error);
    }
  }
}
