-- Sessions that end by themselves, and tokens that end with their session.

-- NULL while the session has no lease, or is paused.
ALTER TABLE sessions ADD COLUMN lease_ends_at BIGINT;
CREATE INDEX sessions_by_lease ON sessions (lease_ends_at) WHERE lease_ends_at IS NOT NULL;
CREATE INDEX sessions_by_scope ON sessions (org, scope, id);

ALTER TABLE tokens ADD COLUMN session_id TEXT REFERENCES sessions (id) ON DELETE CASCADE;
CREATE INDEX tokens_by_session ON tokens (session_id) WHERE session_id IS NOT NULL;
