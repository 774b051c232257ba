-- The grants that are in force. A row goes when its grant ends; the audit log and the calls keep the rest.

CREATE TABLE grants (
    id           TEXT PRIMARY KEY,
    session_id   TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    org          TEXT NOT NULL,
    conversation TEXT NOT NULL,
    user_name    TEXT NOT NULL,
    agent        TEXT NOT NULL,
    -- The giver's, if they had one.
    token_id     TEXT,
    ends_at      BIGINT NOT NULL,
    body         TEXT NOT NULL
);
CREATE INDEX grants_by_session ON grants (session_id);
CREATE INDEX grants_by_token ON grants (token_id);
CREATE INDEX grants_by_end ON grants (ends_at);

-- The delegator's token that made it.
ALTER TABLE tokens ADD COLUMN made_by TEXT;
CREATE INDEX tokens_by_maker ON tokens (made_by, ends_at) WHERE made_by IS NOT NULL;
