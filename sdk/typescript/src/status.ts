// Turns the API's errors into ours.

import { fromBinary } from "@bufbuild/protobuf";
import { anyUnpack, durationMs } from "@bufbuild/protobuf/wkt";
import { status as Code, type StatusObject } from "@grpc/grpc-js";
import * as errors from "./errors.js";
import { ErrorInfoSchema, RetryInfoSchema } from "./generated/google/rpc/error_details_pb.js";
import { type Status, StatusSchema } from "./generated/google/rpc/status_pb.js";
import type { ToolCall } from "./v1.js";

const BY_REASON = new Map(Object.values(errors).map((kind) => [new kind("").reason, kind]));
/** How gRPC reports a connection that could not be made, or that broke. */
const BROKEN = [Code.UNAVAILABLE, Code.INTERNAL, Code.CANCELLED, Code.UNKNOWN];

export function fromRpc({ code, details, metadata }: StatusObject): errors.SandboxError {
  const [encoded] = metadata.get("grpc-status-details-bin");
  if (encoded instanceof Uint8Array) return fromStatus(fromBinary(StatusSchema, encoded));
  return BROKEN.includes(code) ? unavailable(details) : new errors.SandboxError(`${Code[code]}: ${details}`);
}

export function fromCall(call: ToolCall): errors.SandboxError {
  const error = call.error ? fromStatus(call.error) : new errors.SandboxError("the call failed, and does not say why");
  return Object.assign(error, { call });
}

export function unavailable(cause: string): errors.UnavailableError {
  const advice = "Check that the daemon runs, then repeat the request with the same id.";
  const metadata = { recoverable: "true", started: "true", retry: "same_id", advice };
  return new errors.UnavailableError(`no answer from the daemon: ${cause}`, metadata);
}

export function damaged(path: string): errors.FileChangedError {
  const message = `the bytes received of ${JSON.stringify(path)} are not those that were sent`;
  return new errors.FileChangedError(message, { retry: "new_id" });
}

function fromStatus({ message, details }: Status): errors.SandboxError {
  const info = details.map((it) => anyUnpack(it, ErrorInfoSchema)).find(Boolean);
  const delay = details.map((it) => anyUnpack(it, RetryInfoSchema)).find(Boolean)?.retryDelay;
  const error = new (BY_REASON.get(info?.reason ?? "") ?? errors.SandboxError)(message, info?.metadata);
  return Object.assign(error, { reason: info?.reason ?? error.reason, retryAfterMs: delay && durationMs(delay) });
}
