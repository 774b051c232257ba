-- A record is the JSON in `body`. The other columns repeat what queries filter on.
-- Times are microseconds since 1970. `conversation` is hexadecimal, since an id may hold NUL.

CREATE TABLE sessions (
    id           TEXT PRIMARY KEY,
    org          TEXT NOT NULL,
    conversation TEXT NOT NULL,
    user_name    TEXT NOT NULL,
    scope        TEXT NOT NULL,
    state        TEXT NOT NULL,
    storage      TEXT,
    last_used_at BIGINT NOT NULL,
    erase_at     BIGINT,
    body         TEXT NOT NULL,
    UNIQUE (org, conversation)
);
CREATE INDEX sessions_by_use ON sessions (storage, last_used_at);
CREATE INDEX sessions_by_state ON sessions (state, id);
CREATE INDEX sessions_by_org ON sessions (org, id);
CREATE INDEX sessions_by_erase ON sessions (erase_at) WHERE erase_at IS NOT NULL;

-- The digest of each deleted conversation's organization and id.
CREATE TABLE tombstones (
    digest     TEXT PRIMARY KEY,
    deleted_at BIGINT NOT NULL
);

CREATE TABLE staged_files (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    path       TEXT NOT NULL,
    digest     TEXT,
    staged_at  BIGINT NOT NULL,
    PRIMARY KEY (session_id, path)
);

CREATE TABLE tool_calls (
    id           TEXT PRIMARY KEY,
    org          TEXT NOT NULL,
    conversation TEXT NOT NULL,
    -- The digest of the session and request id, or NULL once the id is free again.
    request_key  TEXT UNIQUE,
    user_name    TEXT NOT NULL,
    agent        TEXT NOT NULL,
    function     TEXT NOT NULL,
    state        TEXT NOT NULL,
    outcome      TEXT,
    created_at   BIGINT NOT NULL,
    body         TEXT NOT NULL
);
CREATE INDEX tool_calls_by_conversation ON tool_calls (conversation, id);
CREATE INDEX tool_calls_by_time ON tool_calls (created_at);
CREATE INDEX tool_calls_unfinished ON tool_calls (id) WHERE state <> 'finished';

-- Apart from the call, which is rewritten at each step and listed without them.
CREATE TABLE call_files (
    call_id TEXT PRIMARY KEY REFERENCES tool_calls (id) ON DELETE CASCADE,
    body    TEXT NOT NULL
);
