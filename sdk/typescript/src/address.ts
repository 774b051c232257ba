// Where the daemon is, and how a channel to it is set up.

import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { Client, credentials } from "@grpc/grpc-js";

const SYSTEM_SOCKET = "/run/sandboxd/sandboxd.sock";
const OPTIONS = {
  "grpc.enable_http_proxy": 0,
  "grpc.enable_retries": 0,
  "grpc.service_config_disable_resolution": 1,
  "grpc.use_local_subchannel_pool": 1,
  "grpc.initial_reconnect_backoff_ms": 100,
  "grpc.max_reconnect_backoff_ms": 1000,
  // A stream may be silent for as long as an approval takes, so only pings find a dead peer.
  "grpc.keepalive_time_ms": 30_000,
  "grpc.max_receive_message_length": 16 << 20,
  "grpc-node.flow_control_window": 1 << 20,
};

export function dial(address?: string, ca?: string): Client {
  const where = address || process.env.SANDBOXD_ADDR || `unix:${defaultSocket()}`;
  if (where.startsWith("unix:")) {
    return new Client(`unix:${resolve(where.replace(/^unix:(\/\/)?/, ""))}`, credentials.createInsecure(), OPTIONS);
  }
  if (!/^https?:\/\//.test(where) || !URL.canParse(where)) {
    throw new TypeError(`the address ${JSON.stringify(where)} must start with unix:, https:// or http://`);
  }
  const { protocol, hostname, port } = new URL(where);
  if (protocol === "https:") {
    const authority = ca || process.env.SANDBOXD_CA;
    const tls = credentials.createSsl(authority ? readFileSync(authority) : null);
    return new Client(`dns:///${hostname}:${port || 443}`, tls, OPTIONS);
  }
  if (!/^(localhost|127(\.\d+){3}|\[::1\])$/.test(hostname)) {
    throw new TypeError(`${where} would carry the token in the clear; use https://`);
  }
  return new Client(`dns:///${hostname}:${port || 80}`, credentials.createInsecure(), OPTIONS);
}

function defaultSocket(): string {
  const base = process.env.XDG_RUNTIME_DIR || process.env.XDG_STATE_HOME || join(homedir(), ".local/state");
  const own = join(base, "sandboxd/sandboxd.sock");
  return existsSync(own) && process.geteuid?.() !== 0 ? own : SYSTEM_SOCKET;
}
