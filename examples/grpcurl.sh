#!/usr/bin/env bash
# The main flow, driven by grpcurl through reflection alone. Prints the report that it fetches.
# Run it from the repository root, with SANDBOXD_ADDR=unix:PATH naming a daemon on which run_command needs approval.
# shellcheck disable=SC2016 # The variables in single quotes are jq's.
set -euo pipefail
shopt -s inherit_errexit

addr=${SANDBOXD_ADDR:?set it to unix:PATH, the socket of a running daemon}
conversation=grpcurl-$(date +%s)-$$

# rpc SERVICE/METHOD [JQ-OPTION...] FILTER: sends the messages that the jq filter makes.
rpc() {
    jq -n --arg conversation "$conversation" "${@:2}" | grpcurl -plaintext -d @ "$addr" "sandboxd.v1.$1"
}

# 1. Open the session. The trap deletes it, however this script ends.
session=$(rpc Sandbox/OpenSession '{$conversation}' | jq '{conversation, generation}')
trap 'rpc Sandbox/DeleteConversation "{\$conversation}" >/dev/null' EXIT

# 2. Stage two files. In JSON, bytes are base64.
rpc Sandbox/StageFiles --argjson session "$session" --rawfile csv examples/sales.csv --rawfile py examples/report.py '
    {$session, requestId: "stage-1", parts: [{path: "sales.csv", data: ($csv | @base64)}]},
    {parts: [{path: "report.py", data: ($py | @base64)}], complete: true}' >/dev/null

# 3. Ask to run. The first event is the pending call, and the stream then waits for the decision.
exec {events}< <(rpc Sandbox/RunCommand --argjson session "$session" '
    {$session, requestId: "run-1", command: {argv: ["python3", "report.py", "sales.csv"]}}')
jq -n 'input.call.state | select(. != "CALL_STATE_PENDING") | error("the call is \(.), not pending")' <&"$events"

# 4. As the approver, list what is pending and read the review.
id=$(rpc ToolCalls/ListToolCalls '{$conversation, state: "CALL_STATE_PENDING"}' | jq -er '.calls[0].id')
call=$(rpc ToolCalls/GetToolCall --arg id "$id" '{$id}')
jq -r '(.command.argv | @sh), (.files[] | "\(.sha256)  \(.path)")' <<<"$call" >&2

# 5. Approve exactly that review.
rpc ToolCalls/ApproveToolCall --argjson call "$call" '$call | {id, digest: .review.digest}' >/dev/null

# 6. Watch the call to its end: show its output, and require exit code 0.
watched=$(rpc ToolCalls/WatchToolCall --arg id "$id" '{$id}')
jq -j '.output.data // empty | @base64d' <<<"$watched" >&2
jq -se 'last.call.result.exitCode == 0' <<<"$watched" >/dev/null

# 7. Read the report.
rpc Sandbox/ReadFile --argjson session "$session" '{$session, path: "report.md"}' | jq -j '.data // empty | @base64d'
