// The API's messages and services, as they are generated from its protos.

export * from "./generated/sandboxd/v1/admin_pb.js";
export * from "./generated/sandboxd/v1/call_pb.js";
export * from "./generated/sandboxd/v1/function_pb.js";
export * from "./generated/sandboxd/v1/sandbox_pb.js";
export * from "./generated/sandboxd/v1/session_pb.js";
export * from "./generated/sandboxd/v1/tool_calls_pb.js";
