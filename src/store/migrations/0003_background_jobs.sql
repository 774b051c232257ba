-- The finished commands whose processes are still running, or have been cut short with nobody told yet.

CREATE TABLE background_jobs (
    call_id    TEXT PRIMARY KEY REFERENCES tool_calls (id) ON DELETE CASCADE,
    session_id TEXT NOT NULL,
    -- 1 once the processes have ended. The row goes when a later result has told of that.
    has_ended  BIGINT NOT NULL
);
CREATE INDEX background_jobs_by_session ON background_jobs (session_id);
