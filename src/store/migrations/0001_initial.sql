-- A record is the JSON in `body`. The other columns repeat what queries filter on.
-- Times are microseconds since 1970. `conversation` is hexadecimal, since an id may hold NUL.

CREATE TABLE sessions (
    id           TEXT PRIMARY KEY,
    org          TEXT NOT NULL,
    conversation TEXT NOT NULL,
    user_name    TEXT NOT NULL,
    agent        TEXT NOT NULL,
    image        TEXT NOT NULL,
    scope        TEXT NOT NULL,
    state        TEXT NOT NULL,
    storage      TEXT,
    last_used_at BIGINT NOT NULL,
    erase_at     BIGINT,
    -- Empty outside a cluster, and while the session has no node.
    node         TEXT NOT NULL,
    body         TEXT NOT NULL,
    UNIQUE (org, conversation)
);
CREATE INDEX sessions_by_use ON sessions (node, storage, last_used_at);
CREATE INDEX sessions_live ON sessions (org, user_name) WHERE state = 'live';
CREATE INDEX sessions_by_state ON sessions (state, id);
CREATE INDEX sessions_by_org ON sessions (org, id);
CREATE INDEX sessions_by_image ON sessions (image) WHERE storage IS NOT NULL;
CREATE INDEX sessions_by_erase ON sessions (erase_at) WHERE erase_at IS NOT NULL;

-- The digest of each deleted conversation's organization and id.
CREATE TABLE tombstones (
    digest     TEXT PRIMARY KEY,
    deleted_at BIGINT NOT NULL
);
CREATE INDEX tombstones_by_time ON tombstones (deleted_at);

CREATE TABLE staged_files (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    -- PostgreSQL cannot index a long one, so that has its digest here, and is in `long_path`.
    path       TEXT NOT NULL,
    digest     TEXT,
    staged_at  BIGINT NOT NULL,
    -- 1 if a credential was recognized in it.
    flagged    BIGINT NOT NULL,
    long_path  TEXT,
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
    principal    TEXT NOT NULL,
    -- The one that runs it. NULL once that is lost, and may no longer write it.
    node         TEXT,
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

-- What the network refused to each call, apart from it so that it can be summed by host.
CREATE TABLE denials (
    call_id  TEXT NOT NULL REFERENCES tool_calls (id) ON DELETE CASCADE,
    host     TEXT NOT NULL,
    port     BIGINT NOT NULL,
    reason   TEXT NOT NULL,
    attempts BIGINT NOT NULL,
    org      TEXT NOT NULL,
    at       BIGINT NOT NULL
);
CREATE INDEX denials_by_call ON denials (call_id);

-- What webhooks have yet to take.
CREATE TABLE outbox (
    id         TEXT PRIMARY KEY,
    webhook    TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    due_at     BIGINT NOT NULL,
    attempts   BIGINT NOT NULL,
    body       TEXT NOT NULL
);
CREATE INDEX outbox_by_turn ON outbox (webhook, due_at);

CREATE TABLE artifacts (
    id           TEXT PRIMARY KEY,
    session_id   TEXT NOT NULL,
    org          TEXT NOT NULL,
    conversation TEXT NOT NULL,
    created_at   BIGINT NOT NULL,
    body         TEXT NOT NULL,
    provenance   TEXT NOT NULL
);
CREATE INDEX artifacts_by_session ON artifacts (session_id, id);
CREATE INDEX artifacts_by_conversation ON artifacts (org, conversation, id);
CREATE INDEX artifacts_by_time ON artifacts (created_at);

CREATE TABLE images (
    digest TEXT PRIMARY KEY,
    body   TEXT NOT NULL
);

CREATE TABLE tokens (
    id      TEXT PRIMARY KEY,
    -- Of the secret, which is not stored.
    digest  TEXT NOT NULL UNIQUE,
    org     TEXT,
    -- When it expires, or was revoked.
    ends_at BIGINT NOT NULL,
    body    TEXT NOT NULL
);
CREATE INDEX tokens_by_end ON tokens (ends_at);

-- The console's links and cookies.
CREATE TABLE sign_ins (
    digest  TEXT PRIMARY KEY,
    ends_at BIGINT NOT NULL,
    body    TEXT NOT NULL
);

CREATE TABLE agents (
    org  TEXT NOT NULL,
    name TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (org, name)
);

-- Other servers' tools, as each organization has accepted them.
CREATE TABLE acceptances (
    org      TEXT NOT NULL,
    function TEXT NOT NULL,
    body     TEXT NOT NULL,
    PRIMARY KEY (org, function)
);

-- The configuration as it was last in force, to tell what has changed. It has one row.
CREATE TABLE settings (
    id   BIGINT PRIMARY KEY,
    body TEXT NOT NULL
);

-- No column repeats another, so the hash covers all that a query can see.
CREATE TABLE audit (
    sequence  BIGINT PRIMARY KEY,
    at        BIGINT NOT NULL,
    org       TEXT NOT NULL,
    principal TEXT NOT NULL,
    action    TEXT NOT NULL,
    subject   TEXT NOT NULL,
    details   TEXT NOT NULL,
    previous  TEXT NOT NULL,
    hash      TEXT NOT NULL
);
CREATE INDEX audit_by_org ON audit (org, sequence);

CREATE TABLE nodes (
    id          TEXT PRIMARY KEY,
    -- On the database's clock.
    lease_until BIGINT NOT NULL,
    -- 1 once another node has found its lease ended.
    lost        BIGINT NOT NULL,
    body        TEXT NOT NULL
);

-- A transaction writes a row here to keep others out until it ends.
CREATE TABLE locks (
    name TEXT PRIMARY KEY
);
