// A session's functions for commands.

import { create } from "@bufbuild/protobuf";
import { type CallOptions, listOf, span, unlessAborted } from "./call.js";
import { Command, isChunk, type Output, outputOf } from "./command.js";
import { SandboxError } from "./errors.js";
import type { Result } from "./result.js";
import { FileFunctions } from "./session-files.js";
import { fromCall } from "./status.js";
import { collect } from "./upload.js";
import {
  type Command as Asked,
  CallState,
  type Output as Chunk,
  CommandSchema,
  Outcome,
  Sandbox,
  ToolCallSchema,
  ToolCalls,
} from "./v1.js";

interface CommandOptions {
  cwd?: string;
  env?: Record<string, string>;
  /** Bounds everything that the command starts, background jobs too. */
  timeoutMs?: number;
  stdin?: string | Uint8Array;
  /** Why, for the approver. */
  reason?: string;
  asRoot?: boolean;
  listChanges?: boolean;
  /** With these it needs approval, and they are open to the session while its processes live. */
  hosts?: string | readonly string[];
}

export interface RunOptions extends CommandOptions, CallOptions {
  /** Gets output as it comes. If it returns a promise, the next chunk waits for that. */
  onOutput?: (stream: Output["stream"], data: Buffer) => unknown;
}

export interface StartOptions extends CommandOptions, Omit<CallOptions, "wait"> {
  /** Its input is what the handle writes. */
  openStdin?: boolean;
  /** The same, on a terminal of this size. */
  terminal?: readonly [rows: number, columns: number];
}

/** With the largest command, this still fits in a request. */
const MAX_INLINE_STDIN = 2 << 20;

export class CommandFunctions extends FileFunctions {
  /** Runs a shell line or an argv. An exit code, a signal, a timeout and lack of memory are all results. */
  run(line: string | readonly string[], options: RunOptions = {}): Promise<Result> {
    return this.during(options, async (call) => {
      const command = commandOf(line, options);
      let stdin = stdinOf(options);
      if (stdin && stdin.length > MAX_INLINE_STDIN) {
        command.stdinPath = `/tmp/.stdin-${call.derivedId("stdin")}`;
        await this.stageAs(
          call,
          call.derivedId(`stage ${this.generation}`),
          await collect({ [command.stdinPath]: stdin }),
        );
        [stdin, call.record] = [undefined, create(ToolCallSchema)];
      }
      const output: Chunk[] = [];
      for await (const event of call.follow({ ...this.header(call.requestId), command, stdin })) {
        if (!isChunk(event)) continue;
        output.push(event);
        await unlessAborted(options.onOutput?.(outputOf(event).stream, Buffer.from(event.data)), call.signal);
      }
      const canBeRepeated = call.record.error && fromCall(call.record).retry === "same_id";
      // A job that is left running may still read it, and removing it would need approval.
      if (command.stdinPath && !canBeRepeated && !call.record.result?.leftRunning.length) {
        await this.#removeUnlessItWaits(call.derivedId("remove"), command.stdinPath);
      }
      return call.result(output);
    });
  }

  /** Asks for a command as `run` does, and returns its handle as soon as it is recorded, pending or not. */
  start(line: string | readonly string[], options: StartOptions = {}): Promise<Command> {
    return this.during({ ...options, wait: true }, async (call) => {
      const [command, stdin] = [commandOf(line, options), stdinOf(options)];
      if (stdin && stdin.length > MAX_INLINE_STDIN) {
        throw new RangeError("start takes up to 2 MiB of stdin; stage a file, or use openStdin and write");
      }
      for await (const _ of call.follow({ ...this.header(call.requestId), command, stdin })) if (call.record.id) break;
      if (call.record.outcome === Outcome.FAILED) throw fromCall(call.record);
      return new Command(this.channel, call.record);
    });
  }

  /** Cleans up, and leaves no call for an approver to decide. */
  async #removeUnlessItWaits(requestId: string, path: string): Promise<void> {
    try {
      const { call } = await this.channel.call(Sandbox.method.removeFile, { ...this.header(requestId), path });
      if (call?.state === CallState.PENDING) await this.channel.call(ToolCalls.method.cancelToolCall, { id: call.id });
    } catch (error) {
      if (!(error instanceof SandboxError)) throw error;
    }
  }
}

function commandOf(line: string | readonly string[], options: StartOptions): Asked {
  const { cwd, env, reason, asRoot, listChanges, openStdin, terminal } = options;
  return create(CommandSchema, {
    ...(typeof line === "string" ? { shell: line } : { argv: [...line] }),
    ...{ cwd, env, reason, asRoot, listChanges, openStdin },
    timeout: span(options.timeoutMs),
    hosts: listOf(options.hosts),
    terminal: terminal && { rows: terminal[0], columns: terminal[1] },
  });
}

function stdinOf({ stdin }: CommandOptions): Uint8Array | undefined {
  return typeof stdin === "string" ? Buffer.from(stdin) : stdin;
}
