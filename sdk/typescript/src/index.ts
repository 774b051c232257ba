// The client of sandboxd, which gives AI-agent conversations isolated Linux workspaces.

export type { Abortable, CallOptions } from "./call.js";
export type { ApproveOptions, CallFilter, ClientOptions, OpenOptions, ReconcileOptions } from "./client.js";
export { Client } from "./client.js";
export type { Command, Output, State } from "./command.js";
export * from "./errors.js";
export type { Forward } from "./forward.js";
export type { WatchOptions } from "./pending.js";
export type { Result } from "./result.js";
export type { Lasting, Session } from "./session.js";
export type { RunOptions, StartOptions } from "./session-commands.js";
export type { ReadOptions, StageOptions } from "./session-files.js";
export type { Source } from "./upload.js";
export type { Artifact, File, Grant, Link, Snapshot, ToolCall } from "./v1.js";
