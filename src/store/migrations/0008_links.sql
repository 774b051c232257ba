-- Links for people with no token. A row goes when its link expires; the audit log keeps the rest.

CREATE TABLE links (
    id           TEXT PRIMARY KEY,
    -- Of the secret, which is not stored.
    digest       TEXT NOT NULL UNIQUE,
    session_id   TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    org          TEXT NOT NULL,
    conversation TEXT NOT NULL,
    agent        TEXT NOT NULL,
    call_id      TEXT NOT NULL,
    -- The maker's, if they had one.
    token_id     TEXT,
    -- Zero once it is revoked. The row then stays, and no link under its call is in force.
    ends_at      BIGINT NOT NULL,
    uses         BIGINT NOT NULL,
    body         TEXT NOT NULL
);
CREATE INDEX links_by_session ON links (session_id);
CREATE INDEX links_by_end ON links (ends_at);
CREATE INDEX links_revoked ON links (call_id) WHERE ends_at = 0;
