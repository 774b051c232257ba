// A connection to the daemon: opening sessions, deciding calls, and letting users decide their own.

import { create } from "@bufbuild/protobuf";
import { timestampFromDate } from "@bufbuild/protobuf/wkt";
import { dial } from "./address.js";
import { type Abortable, getCall, listOf, span } from "./call.js";
import { Channel, gather, type Init } from "./channel.js";
import { Command, type State } from "./command.js";
import { ConversationDeletedError } from "./errors.js";
import { type WatchOptions, watchPending } from "./pending.js";
import { Session } from "./session.js";
import * as v1 from "./v1.js";

export interface ClientOptions {
  /** `unix:PATH`, `https://HOST:PORT` or, on loopback, `http://`. The default is SANDBOXD_ADDR, or the usual socket. */
  address?: string;
  /** The default is SANDBOXD_TOKEN. */
  token?: string;
  /** The file of a certificate authority. The default is SANDBOXD_CA. */
  ca?: string;
  /** For how long an operation that loses the daemon tries again. The default is a minute. */
  reconnectTimeoutMs?: number;
}

export interface OpenOptions extends InOrg {
  user?: string;
  agent?: string;
  profile?: string;
  scope?: string;
  agentReport?: { owner?: string; purpose?: string; promptDigest?: string };
  /** With that of an earlier `Session`, the first call throws `WorkspaceResetError` if files were lost since. */
  generation?: number;
}

export interface CallFilter extends InConversation {
  user?: string;
  agent?: string;
  function?: string;
  state?: State;
  outcome?: Lowercase<keyof typeof v1.Outcome>;
  since?: Date;
  until?: Date;
}

export interface ApproveOptions extends Abortable {
  /** Each is "prefix:WORDS", "commands" or "edits". */
  grants?: string | readonly string[];
  /** How long those last, or a requested host is open. */
  durationMs?: number;
  /** Takes the snapshot that `decision.snapshot` names, just before the call acts. */
  snapshotFirst?: boolean;
}

export interface ReconcileOptions extends InOrg {
  scope?: string;
  dryRun?: boolean;
  /** Confirms that no conversation is live. */
  allowEmpty?: boolean;
}

type InOrg = Abortable & { org?: string };
type InConversation = InOrg & { conversation?: string };
type Named = { id: string };

const { Admin, Sandbox, ToolCalls } = v1;
const IDS_PER_MESSAGE = 10_000;
const LONGEST_FOR_USER_MS = 12 * 3600_000;

export class Client implements AsyncDisposable {
  readonly #channel: Channel;

  constructor({
    address,
    token = process.env.SANDBOXD_TOKEN ?? "",
    ca,
    reconnectTimeoutMs = 60_000,
  }: ClientOptions = {}) {
    this.#channel = new Channel(dial(address, ca), token.trim(), reconnectTimeoutMs);
  }

  /** Closes the connection and its forwards. Sessions and their commands live on. */
  close(): Promise<void> {
    return this.#channel.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Gets or creates the conversation's session. */
  async open(conversation: string, { generation, signal, ...fields }: OpenOptions = {}): Promise<Session> {
    const info = await this.#channel.call(Sandbox.method.openSession, { ...fields, conversation }, signal);
    return new Session(this.#channel, info, generation || undefined);
  }

  /** A session that exists already, whoever its user is. Of a deleted one, only the artifacts can be read. */
  async session(conversation: string, { org, signal }: InOrg = {}): Promise<Session> {
    try {
      return new Session(
        this.#channel,
        await this.#channel.call(Sandbox.method.getSession, { org, conversation }, signal),
      );
    } catch (error) {
      if (!(error instanceof ConversationDeletedError)) throw error;
      return new Session(this.#channel, create(v1.SessionSchema, { org, conversation }));
    }
  }

  /** Yields the records of sessions, newest first. */
  async *sessions(
    filter: InOrg & { user?: string; state?: "live" | "suspended" | "retired" } = {},
  ): AsyncGenerator<v1.Session> {
    const request = { org: filter.org, user: filter.user, state: variant(v1.SessionState, filter.state) };
    for await (const page of this.#channel.pages(Sandbox.method.listSessions, request, filter.signal))
      yield* page.sessions;
  }

  /**
   * Retires the sessions whose conversations `listLive` does not give, and restores those that it does.
   * It is called after the daemon's clock has been read, so that a conversation which starts meanwhile is kept.
   */
  async reconcile(
    listLive: () => Iterable<string> | AsyncIterable<string> | Promise<Iterable<string>>,
    { signal, ...fields }: ReconcileOptions = {},
  ): Promise<v1.ReconcileResponse> {
    const { serverTime } = await this.#channel.call(
      Sandbox.method.listSessions,
      { org: fields.org, pageSize: 1 },
      signal,
    );
    const listed = await listLive();
    const live = await gather(listed);
    // Anything else would match no conversation, and so retire them all.
    if (typeof listed === "string" || live.some((id) => typeof id !== "string")) {
      throw new TypeError("listLive must give the conversations' ids, each as a string");
    }
    function* messages(): Generator<Init<typeof Sandbox.method.reconcile>> {
      yield { ...fields, asOf: serverTime };
      for (let start = 0; start < live.length; start += IDS_PER_MESSAGE) {
        yield { liveConversations: live.slice(start, start + IDS_PER_MESSAGE) };
      }
      yield { complete: true };
    }
    return this.#channel.call(Sandbox.method.reconcile, messages, signal);
  }

  /** The handle of a command in any state, whichever process asked for it. */
  async attach(callId: string, { signal }: Abortable = {}): Promise<Command> {
    const call = await getCall(this.#channel, callId, false, signal);
    if (!call.command)
      throw new TypeError(`${callId} is a call of ${call.function}; repeat its request with its requestId`);
    return new Command(this.#channel, call);
  }

  /** Yields the records of calls, newest first, without their files. */
  async *calls({ state, outcome, since, until, signal, ...names }: CallFilter = {}): AsyncGenerator<v1.ToolCall> {
    const request = {
      ...names,
      state: variant(v1.CallState, state),
      outcome: variant(v1.Outcome, outcome),
      since: since && timestampFromDate(since),
      until: until && timestampFromDate(until),
    };
    for await (const page of this.#channel.pages(ToolCalls.method.listToolCalls, request, signal)) yield* page.calls;
  }

  /** Yields each call that awaits a decision, and again if its review changes. A runtime gets only its own. */
  watchPending(options: WatchOptions = {}): AsyncGenerator<v1.ToolCall> {
    return watchPending(this.#channel, options);
  }

  /** A call's record. Without `allFiles`, a command lacks the staged files that an earlier approval covered. */
  getCall(callId: string, { allFiles = true, signal }: Abortable & { allFiles?: boolean } = {}): Promise<v1.ToolCall> {
    return getCall(this.#channel, callId, allFiles, signal);
  }

  /** One of the files of an unfinished call's review or, without a path, its stdin. */
  readReviewFile({ id }: Named, path = "", { signal }: Abortable = {}): Promise<Buffer> {
    return this.#readForReview({ id, path }, signal);
  }

  /** Runs a pending command in a throwaway sandbox. Approve the call that this returns, which has `rehearsal`. */
  rehearse({ id }: Named, { signal }: Abortable = {}): Promise<v1.ToolCall> {
    return this.#channel.call(ToolCalls.method.rehearseToolCall, { id }, signal);
  }

  /** What a pending call's rehearsal printed, or a line for each change with the diffs of text files. */
  readRehearsal({ id }: Named, part: "stdout" | "stderr" | "diff", { signal }: Abortable = {}): Promise<Buffer> {
    return this.#readForReview({ id, rehearsalPart: variant(v1.RehearsalPart, part) }, signal);
  }

  /** Approves exactly the review in `call`. If that is no longer the present one, throws `ReviewChangedError`. */
  approve(call: Named & { review?: { digest: string } }, options: ApproveOptions = {}): Promise<v1.ToolCall> {
    const { grants, durationMs, snapshotFirst, signal } = options;
    const giving = { grants: listOf(grants), grantDuration: span(durationMs), snapshotFirst };
    return this.#channel.call(
      ToolCalls.method.approveToolCall,
      { id: call.id, digest: call.review?.digest, ...giving },
      signal,
    );
  }

  /** Rejects a pending call. The reason reaches the agent. */
  reject({ id }: Named, reason: string, { signal }: Abortable = {}): Promise<v1.ToolCall> {
    return this.#channel.call(ToolCalls.method.rejectToolCall, { id, reason }, signal);
  }

  /** Ends a call, and kills all that it started. */
  cancel({ id }: Named, { signal }: Abortable = {}): Promise<v1.ToolCall> {
    return this.#channel.call(ToolCalls.method.cancelToolCall, { id }, signal);
  }

  /** Yields the grants that are in force, newest first. */
  async *grants({ signal, ...filter }: InConversation = {}): AsyncGenerator<v1.Grant> {
    for await (const page of this.#channel.pages(ToolCalls.method.listGrants, filter, signal)) yield* page.grants;
  }

  /** Ends a grant, and closes the connections to its host. */
  revokeGrant(id: string, { signal }: Abortable = {}): Promise<v1.Grant> {
    return this.#channel.call(ToolCalls.method.revokeGrant, { id }, signal);
  }

  /** Yields the download and preview links that are in force, newest first, without their URLs. */
  async *links({ signal, ...filter }: InConversation = {}): AsyncGenerator<v1.Link> {
    for await (const page of this.#channel.pages(ToolCalls.method.listLinks, filter, signal)) yield* page.links;
  }

  /** Ends a link, and any others from repeats of its request. */
  revokeLink(id: string, { signal }: Abortable = {}): Promise<v1.Link> {
    return this.#channel.call(ToolCalls.method.revokeLink, { id }, signal);
  }

  /** The secret of a new token with which a user decides their own calls, for 12 hours by default. */
  async userToken(user: string, options: InConversation & { ttlMs?: number } = {}): Promise<string> {
    const { org, conversation, ttlMs = LONGEST_FOR_USER_MS, signal } = options;
    const request = { principal: user, role: v1.Role.APPROVER, org, user, conversation, ttl: span(ttlMs) };
    return (await this.#channel.call(Admin.method.createToken, request, signal)).secret;
  }

  /** A link that signs a user in to the console, once, to decide their own calls. */
  async userLink(user: string, { signal, ...fields }: InConversation = {}): Promise<string> {
    return (await this.#channel.call(Admin.method.createSignInLink, { ...fields, user }, signal)).url;
  }

  async #readForReview(request: Init<typeof ToolCalls.method.readReviewFile>, signal?: AbortSignal): Promise<Buffer> {
    const parts = await this.#channel.collect(ToolCalls.method.readReviewFile, request, signal);
    return Buffer.concat(parts.map((part) => part.data));
  }
}

/** A name that is misspelled must not become no filter at all. */
function variant(variants: Record<string, string | number>, name?: string): number | undefined {
  const value = name === undefined ? undefined : variants[name.toUpperCase()];
  if (name !== undefined && typeof value !== "number") throw new RangeError(`there is no ${JSON.stringify(name)} here`);
  return value as number | undefined;
}
