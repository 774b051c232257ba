// Each method of E2B's JavaScript SDK, with its documented result and its class of error.

import assert from "node:assert/strict";
import { once } from "node:events";
import { get } from "node:http";
import { text } from "node:stream/consumers";
import { test } from "node:test";
import { CommandExitError, FileNotFoundError, FileType, NotFoundError, Sandbox, TimeoutError } from "e2b";

async function create(context, ...options) {
  const sandbox = await Sandbox.create(...options);
  context.after(() => sandbox.kill());
  return sandbox;
}

/** A callback that collects what it is given, and a promise that this has come to hold some words. */
function collector() {
  let seen = "";
  const more = new EventTarget();
  const add = (part) => {
    seen += Buffer.from(part);
    more.dispatchEvent(new Event("more"));
  };
  const until = async (words) => {
    while (!seen.includes(words)) await once(more, "more");
  };
  return [add, until];
}

test("a sandbox is made, found, paused, resumed and killed", async (context) => {
  const metadata = { from: "javascript & č" };
  const sandbox = await create(context, "small", { metadata, envs: { A: "1" } });
  const [listed] = await Sandbox.list({ query: { metadata } }).nextItems();
  assert.deepEqual([listed.sandboxId, listed.templateId, listed.state], [sandbox.sandboxId, "small", "running"]);
  await sandbox.setTimeout(2_000_000);
  assert.ok((await sandbox.getInfo()).endAt - Date.now() > 1_800_000);
  assert.deepEqual([await sandbox.pause(), await sandbox.pause(), await sandbox.isRunning()], [true, false, false]);
  const again = await Sandbox.connect(sandbox.sandboxId);
  assert.equal((await again.commands.run("echo $A $(whoami) $PWD")).stdout, "1 user /home/user\n");
  assert.deepEqual([await Sandbox.kill(again.sandboxId), await Sandbox.kill(again.sandboxId)], [true, false]);
  await assert.rejects(sandbox.getInfo(), NotFoundError);
});

test("snapshots and forks", async (context) => {
  const sandbox = await create(context);
  await sandbox.files.write("file", "kept");
  const { snapshotId } = await sandbox.createSnapshot();
  const [fork] = await sandbox.fork();
  context.after(() => fork.kill());
  assert.equal((await sandbox.listSnapshots().nextItems())[0].snapshotId, snapshotId);
  for (const copy of [fork, await create(context, snapshotId)]) assert.equal(await copy.files.read("file"), "kept");
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);
});

test("commands", async (context) => {
  const { commands } = await create(context);
  const failed = await commands.run("echo out; echo err >&2; exit 3").catch((error) => error);
  assert.ok(failed instanceof CommandExitError);
  assert.deepEqual([failed.exitCode, failed.stdout, failed.stderr], [3, "out\n", "err\n"]);

  const first = await commands.run("cat", { background: true, stdin: true });
  assert.equal((await commands.list())[0].pid, first.pid);
  await first.disconnect();
  const second = await commands.connect(first.pid);
  await commands.sendStdin(first.pid, "hello");
  await commands.closeStdin(first.pid);
  assert.equal((await second.wait()).stdout, "hello");
  assert.equal(await commands.kill(first.pid), false);

  const sleeping = await commands.run("sleep 1000", { background: true });
  assert.equal(await sleeping.kill(), true);
  await assert.rejects(sleeping.wait(), CommandExitError);
  await assert.rejects(commands.run("sleep 1000", { timeoutMs: 500 }), TimeoutError);
});

test("a terminal", async (context) => {
  const { pty } = await create(context);
  const [onData, until] = collector();
  const terminal = await pty.create({ rows: 24, cols: 80, onData });
  await pty.resize(terminal.pid, { rows: 50, cols: 132 });
  await pty.sendInput(terminal.pid, Buffer.from("stty size\n"));
  await until("50 132");
  assert.equal(await pty.kill(terminal.pid), true);
  await assert.rejects(terminal.wait(), CommandExitError);
});

test("files", async (context) => {
  const { files } = await create(context);
  assert.deepEqual([await files.makeDir("w"), await files.makeDir("w")], [true, false]);
  const [note, until] = collector();
  const watch = await files.watchDir("w", ({ type, name }) => note(`${type} ${name};`), { recursive: true });
  assert.equal((await files.write("w/d/č.txt", "text")).path, "/home/user/w/d/č.txt");
  await until("write d/č.txt;");
  await watch.stop();
  await files.write([
    { path: "one", data: new Blob(["1"]) },
    { path: "two", data: new Uint8Array([0, 255]).buffer },
  ]);
  assert.deepEqual([...(await files.read("two", { format: "bytes" }))], [0, 255]);
  assert.equal((await files.rename("one", "w/one")).type, FileType.FILE);
  assert.equal(await text(await files.read("w/one", { format: "stream" })), "1");
  assert.deepEqual(
    (await files.list("w", { depth: 2 })).map((entry) => entry.name),
    ["d", "č.txt", "one"],
  );
  assert.equal((await files.getInfo("two")).size, 2);
  await files.remove("w");
  assert.equal(await files.exists("w"), false);
  await assert.rejects(files.read("w/one"), FileNotFoundError);
});

test("a port", async (context) => {
  const sandbox = await create(context);
  await sandbox.files.write("index.html", "served");
  const [onStdout, until] = collector();
  const server = await sandbox.commands.run("python3 -u -m http.server -b 127.0.0.1", { background: true, onStdout });
  await until("Serving");
  await server.disconnect();
  const [answer] = await once(get(process.env.E2B_API_URL, { headers: { host: sandbox.getHost(8000) } }), "response");
  assert.equal(await text(answer), "served");
});

test("a command is approved, and another is rejected", async (context) => {
  const { commands } = await create(context, { apiKey: process.env.WATCHED_KEY });
  assert.equal((await commands.run("echo approved | tee file")).stdout, "approved\n");
  await assert.rejects(commands.run("rm file"), { exitCode: 126, stderr: /Leave it there/ });
});
