// What a command did, and how that is told to a model.

import { create } from "@bufbuild/protobuf";
import { timestampDate } from "@bufbuild/protobuf/wkt";
import { compose, type Stream, sum } from "./render.js";
import {
  type CommandResult,
  CommandResultSchema,
  type Denial,
  DenialReason,
  Limit,
  Outcome,
  type Output,
  OutputStream,
  type Process,
  type ToolCall,
} from "./v1.js";

const LIMIT_ADVICE: Record<string, string> = {
  timeout: "Ask for a longer timeout, or do less in one command.",
  memory: "Use less memory, such as by working on the data in pieces.",
  cpu: "The command was slowed down; more threads will not help.",
  processes: "Start fewer processes and threads at once.",
  disk: "Remove files that are no longer needed.",
  output: "Write long output to a file, and read the parts that matter.",
  storage: "The host or the organization is short of disk space. Remove files, or tell the user.",
  connections: "Open fewer connections at once.",
};

/** The end of a command, from `run` or `wait`. */
export class Result {
  /** The whole record. Its `result` also has resource use, `leftRunning`, `endedJobs` and `changes`. */
  readonly call: ToolCall;
  /** "exited", "signaled", "timed_out" or "out_of_memory"; in an error, "cancelled" or "interrupted". */
  readonly outcome: string;
  /** It exited by itself, with 0. */
  readonly ok: boolean;
  readonly exitCode?: number;
  readonly signal?: number;
  readonly stdout: Buffer;
  readonly stderr: Buffer;
  /** The middle of a stream was dropped. */
  readonly truncated: boolean;
  /** Such as "memory" or "timeout", even after exit code 0. */
  readonly limitsHit: string[];
  /** What the network refused, even after exit code 0. */
  readonly denials: Denial[];
  /** What an approver could open of that, for the `hosts` of `run` or for `requestHost`. */
  readonly hostsToAskFor: string[];
  /** @internal */
  readonly streams: [Stream, Stream];
  readonly #result: CommandResult;

  /** @internal */
  constructor(call: ToolCall, output: Output[]) {
    const result = call.result ?? create(CommandResultSchema);
    this.#result = result;
    this.streams = [join(OutputStream.STDOUT, output), join(OutputStream.STDERR, output)];
    this.call = call;
    this.outcome = nameOf(Outcome, call.outcome);
    this.ok = call.outcome === Outcome.EXITED && result.exitCode === 0;
    this.exitCode = result.exitCode;
    this.signal = result.signal;
    this.stdout = this.streams[0].data;
    this.stderr = this.streams[1].data;
    this.truncated = result.truncated || this.streams.some((stream) => stream.dropped);
    this.limitsHit = result.limitsHit.map((limit) => nameOf(Limit, limit));
    this.denials = result.denials;
    this.hostsToAskFor = [...new Set(result.denials.map((denial) => denial.ask).filter(Boolean))].sort();
  }

  /** The outcome, the output's head and tail, and what to do next, in at most `budget` bytes of UTF-8. */
  render(budget = 8000): string {
    return compose([this.#headline(), ...this.#notes()], this.streams, budget);
  }

  #headline(): string {
    if (this.outcome === "exited") return `Exit code ${this.exitCode}.`;
    if (this.outcome === "signaled") return `Killed by signal ${this.signal}.`;
    return `${this.outcome.replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase())}.`;
  }

  *#notes(): Generator<string> {
    const { leftRunning, endedJobs, changes } = this.#result;
    for (const limit of this.limitsHit) yield `Limit hit: ${limit}. ${LIMIT_ADVICE[limit] ?? ""}`.trimEnd();
    if (this.denials.length) {
      yield `Network denied: ${this.denials.map(describeDenial).join(", ")}`;
      const hosts = this.hostsToAskFor.map((host) => JSON.stringify(host)).join(", ");
      yield hosts
        ? `An approver can open what is needed: run it again with hosts=[${hosts}].`
        : "The network's rules are the operator's: use an allowed host, or ask the user.";
    }
    if (leftRunning[0]?.deadline) {
      const deadline = timestampDate({ ...leftRunning[0].deadline, nanos: 0 })
        .toISOString()
        .replace(".000", "");
      yield `Left running until the command's timeout, at ${deadline}: ${describeProcesses(leftRunning)}`;
    }
    for (const job of endedJobs) {
      yield `The background job of call ${job.callId} has ended, since ${job.cause}: ${describeProcesses(job.processes)}`;
    }
    for (const label of ["created", "changed", "removed"] as const) {
      if (changes?.[label].length) yield `Files ${label}: ${changes[label].join(", ")}`;
    }
    if (changes?.incomplete) yield "The list of files is incomplete.";
  }
}

/** A newer daemon may send a value that has no name here. */
export function nameOf(names: Record<number, string>, value: number): string {
  return names[value]?.toLowerCase() ?? "unknown";
}

function join(stream: OutputStream, output: Output[]): Stream {
  const chunks = output.filter((chunk) => chunk.stream === stream);
  const beforeGap = chunks.slice(
    0,
    Math.max(
      chunks.findIndex((chunk) => chunk.skipped),
      0,
    ),
  );
  return {
    name: nameOf(OutputStream, stream),
    data: Buffer.concat(chunks.map((chunk) => chunk.data)),
    gap: sum(beforeGap.map((chunk) => chunk.data.length)),
    dropped: sum(chunks.map((chunk) => Number(chunk.skipped))),
  };
}

function describeProcesses(processes: Process[]): string {
  return processes.map(({ command, pid }) => `${command} (pid ${pid})`).join(", ");
}

function describeDenial({ host, port, reason, uncertain }: Denial): string {
  const why = nameOf(DenialReason, reason).replaceAll("_", " ");
  return `${host}${port ? `:${port}` : ""} (${why}${uncertain ? ", perhaps to another command" : ""})`;
}
