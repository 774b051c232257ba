// What only this SDK has: `await using`, `AbortSignal`, and classes of errors. SANDBOXD_ADDR names a daemon whose
// commands need no approval.

import assert from "node:assert/strict";
import { once } from "node:events";
import { connect } from "node:net";
import { Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { Client, type Command, FileNotFoundError, SandboxError, UnavailableError } from "sandboxd";
import { Outcome, type ToolCall } from "sandboxd/v1";

async function latest(client: Client, conversation: string): Promise<ToolCall> {
  for await (const call of client.calls({ conversation })) return call;
  assert.fail("there is no call");
}

test("leaving a scope cancels a command, ends a forward and closes the client", async () => {
  let closed: Client;
  {
    await using client = new Client();
    const session = await client.open("scope");
    let [left, port]: [Command | undefined, number] = [undefined, 0];
    {
      await using command = await session.start("sleep 1000");
      await using forward = await session.forward(8000);
      [left, port] = [command, forward.address[1]];
    }
    assert.equal(left.call.outcome, Outcome.CANCELLED);
    assert.equal((await latest(client, "scope")).outcome, Outcome.CANCELLED);
    await assert.rejects(once(connect(port, "127.0.0.1"), "connect"), { code: "ECONNREFUSED" });
    closed = client;
  }
  await assert.rejects(closed.open("scope"), UnavailableError);
});

test("aborting cancels a call, even before its first answer, unless its id was chosen", async () => {
  await using client = new Client();
  const session = await client.open("abort");
  const reason = new Error("enough");
  const late = new AbortController();
  const neverReturns = () => new Promise(() => late.abort(reason));
  await assert.rejects(session.run("echo; sleep 1000", { signal: late.signal, onOutput: neverReturns }), reason);
  for (let delay = 0; delay < 12; delay++) {
    const signal = AbortSignal.timeout(delay);
    const asked = [session.run("sleep 1000", { signal }), session.reset({ signal })];
    await Promise.all(asked.map((it) => assert.rejects(it, { name: "TimeoutError" })));
  }
  for await (const call of client.calls({ conversation: "abort" })) assert.equal(call.outcome, Outcome.CANCELLED);

  const stop = new AbortController();
  const options = { requestId: "mine", signal: stop.signal, onOutput: () => stop.abort(reason) };
  await assert.rejects(session.run("echo; sleep 1000", options), reason);
  await using command = await client.attach((await latest(client, "abort")).id);
  assert.equal(await command.state(), "running");
});

test("a file is a stream, and a reason is a class", async () => {
  await using client = new Client();
  const session = await client.open("stream");
  await session.stage({ note: "zpráva" });
  assert.equal(await text(Readable.from(session.stream("note"))), "zpráva");
  const error = await session.read("none").catch((it: unknown) => it);
  assert.ok(error instanceof FileNotFoundError && error instanceof SandboxError);
  assert.deepEqual([error.name, error.reason], ["FileNotFoundError", "FILE_NOT_FOUND"]);
});
