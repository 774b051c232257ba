// Receives a file or a folder, and asks for it again when the stream breaks.

import { createHash } from "node:crypto";
import { type Call, present } from "./call.js";
import type { Channel } from "./channel.js";
import { type Writer, writerFor } from "./save.js";
import { damaged } from "./status.js";
import { CallState, type ReadFileResponse, type ToolCall } from "./v1.js";

/** Makes one attempt at ReadFile or ReadArtifact. */
export type Attempt = () => AsyncIterable<ReadFileResponse>;

/** Yields each byte of a file once, and throws in place of ending if they do not have its digest. */
export async function* chunks(channel: Channel, call: Call, attempt: Attempt): AsyncGenerator<Buffer> {
  const outage = channel.outage(call.signal);
  const digest = createHash("sha256");
  for (let given = 0; ; ) {
    let record: ToolCall | undefined;
    let [received, expected] = [0, ""];
    try {
      for await (const response of attempt()) {
        record ??= response.call;
        expected = response.sha256;
        const fresh = response.data.subarray(given - received);
        received += response.data.length;
        if (!fresh.length) continue;
        outage.end();
        given += fresh.length;
        digest.update(fresh);
        yield Buffer.from(fresh.buffer, fresh.byteOffset, fresh.length);
      }
    } catch (error) {
      await outage.waitOrThrow(error);
      continue;
    }
    if (call.mustWait(present(record))) await call.waitFor(CallState.FINISHED);
    else if (expected === digest.digest("hex")) return;
    else throw damaged(present(record).path);
  }
}

/** Saves it to a local path. Each attempt starts over. */
export async function save(channel: Channel, call: Call, attempt: Attempt, destination: string): Promise<void> {
  await call.answer(() => channel.outage(call.signal).retry(() => saveOnce(attempt, destination)));
}

async function saveOnce(attempt: Attempt, destination: string): Promise<{ call?: ToolCall }> {
  let call: ToolCall | undefined;
  let writer: Writer | undefined;
  try {
    for await (const response of attempt()) {
      call ??= response.call;
      if (call?.state === CallState.FINISHED) writer ??= await writerFor(present(call.files.at(-1)), destination);
      await writer?.write(response);
    }
    await writer?.finish();
    return { call };
  } finally {
    await writer?.discard();
  }
}
