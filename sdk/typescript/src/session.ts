// A session, with its functions for the network, links, tools and the workspace as a whole.

import { once } from "node:events";
import { createServer } from "node:net";
import { type Abortable, type CallOptions, present, span } from "./call.js";
import { Forward } from "./forward.js";
import { CommandFunctions } from "./session-commands.js";
import {
  CallState,
  type CreateLinkRequest,
  type Grant,
  type Link,
  type ListFunctionsResponse,
  Sandbox,
  type Snapshot,
} from "./v1.js";

export interface Lasting extends CallOptions {
  durationMs?: number;
}

/** A conversation's sandbox, from `Client.open`. A method that needs approval waits for it. */
export class Session extends CommandFunctions {
  /** Asks an approver to open `HOST`, `HOST:PORT` or a preset to the conversation. The grant says until when. */
  async requestHost(host: string, reason = "", options: CallOptions = {}): Promise<Grant> {
    const { call } = await this.ask(Sandbox.method.requestHost, { host, reason }, options);
    return present(call.decision?.grants.at(-1));
  }

  /** Listens in this process, and carries each connection to a port in the sandbox. */
  async forward(
    port: number,
    options: Lasting & { listen?: readonly [host: string, port: number] } = {},
  ): Promise<Forward> {
    const [host, localPort] = options.listen ?? ["127.0.0.1", 0];
    const listener = createServer({ allowHalfOpen: true, noDelay: true }, (early) => early.destroy());
    await once(listener.listen(localPort, host), "listening");
    try {
      return await this.during(options, async (call) => {
        const fields = { port, duration: span(options.durationMs) };
        const opening = { ...fields, openOnly: true };
        call.record = (
          await this.askAs(call, call.requestId, Sandbox.method.forwardPort, opening, CallState.RUNNING)
        ).call;
        return new Forward(this.channel, call, { ...fields, ...this.header(call.requestId) }, listener);
      });
    } catch (error) {
      listener.close();
      throw error;
    }
  }

  /** A link at which anyone reaches a web server in the sandbox. It outlives this client. */
  previewLink(port: number, options: Lasting = {}): Promise<Link> {
    return this.#link({ case: "port", value: port }, options);
  }

  /** A link from which anyone downloads an artifact, for an hour by default. */
  downloadLink(artifactId: string, options: Lasting = {}): Promise<Link> {
    return this.#link({ case: "artifactId", value: artifactId }, options);
  }

  /** The `functions` that it may use, other servers' tools too, and `errors` for servers that did not answer. */
  listFunctions({ signal }: Abortable = {}): Promise<ListFunctionsResponse> {
    const { org, conversation } = this.info;
    return this.channel.call(Sandbox.method.listFunctions, { org, conversation }, signal);
  }

  /** Calls `CONNECTION.tool` at most once, and returns MCP's `CallToolResult`. */
  async callTool(
    name: string,
    input: Record<string, unknown>,
    options: CallOptions = {},
  ): Promise<Record<string, unknown>> {
    const fields = { function: name, argumentsJson: JSON.stringify(input) };
    return JSON.parse((await this.ask(Sandbox.method.callTool, fields, options)).resultJson);
  }

  /** Saves all of the workspace's files as they are now. Without a name, the snapshot gets the next number. */
  async snapshot(name = "", options: CallOptions = {}): Promise<Snapshot> {
    return present((await this.ask(Sandbox.method.createSnapshot, { name }, options)).call.snapshots[0]);
  }

  /** The conversation's snapshots, oldest first. */
  async listSnapshots(options: CallOptions = {}): Promise<Snapshot[]> {
    return (await this.ask(Sandbox.method.listSnapshots, {}, options)).call.snapshots;
  }

  /** Stops every process, and replaces the workspace's files with a snapshot's. */
  async restore(name: string, options: CallOptions = {}): Promise<void> {
    this.renew(present((await this.ask(Sandbox.method.restoreSnapshot, { name }, options)).session));
  }

  async deleteSnapshot(name: string, options: CallOptions = {}): Promise<void> {
    await this.ask(Sandbox.method.deleteSnapshot, { name }, options);
  }

  /** Makes a new conversation whose workspace starts as a copy of this one, or of one of its snapshots. */
  async fork(conversation: string, options: CallOptions & { snapshot?: string } = {}): Promise<Session> {
    await this.ask(Sandbox.method.forkSession, { newConversation: conversation, snapshot: options.snapshot }, options);
    const named = { org: this.info.org, conversation };
    return new Session(this.channel, await this.channel.call(Sandbox.method.getSession, named, options.signal));
  }

  /** Stops every process and empties the workspace. */
  async reset(options: CallOptions = {}): Promise<void> {
    this.renew(present((await this.ask(Sandbox.method.resetWorkspace, {}, options)).session));
  }

  /** Erases the session; its conversation's id is refused from then on. `purge` erases calls and artifacts too. */
  async delete({ purge, signal }: Abortable & { purge?: boolean } = {}): Promise<void> {
    const { org, conversation } = this.info;
    await this.channel.call(Sandbox.method.deleteConversation, { org, conversation, purge }, signal);
  }

  async #link(target: CreateLinkRequest["target"], options: Lasting): Promise<Link> {
    const fields = { target, duration: span(options.durationMs) };
    return present((await this.ask(Sandbox.method.createLink, fields, options, CallState.RUNNING)).link);
  }
}
