-- Each lets one filter walk the calls that it matches, newest first.
CREATE INDEX tool_calls_by_org ON tool_calls (org, id);
CREATE INDEX tool_calls_by_user ON tool_calls (user_name, id);
CREATE INDEX tool_calls_by_agent ON tool_calls (agent, id);
CREATE INDEX tool_calls_by_function ON tool_calls (function, id);
CREATE INDEX tool_calls_by_outcome ON tool_calls (outcome, id) WHERE outcome IS NOT NULL;
CREATE INDEX denials_by_host ON denials (host, call_id);
