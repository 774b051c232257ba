-- The credentials that an approver has let through in each session, as digests salted with the session's id.

CREATE TABLE approved_credentials (
    session_id TEXT NOT NULL REFERENCES sessions (id) ON DELETE CASCADE,
    digest     TEXT NOT NULL,
    PRIMARY KEY (session_id, digest)
);
