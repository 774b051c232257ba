-- What has been written to each workspace through the API. Reviews refer to it, so it outlasts its session.
-- `staged_files` holds format 1's list of a workspace until that is next used.

CREATE TABLE workspaces (
    -- The session's id and the generation.
    id           TEXT PRIMARY KEY,
    org          TEXT NOT NULL,
    conversation TEXT NOT NULL,
    revision     TEXT NOT NULL,
    -- When its files were lost or deleted.
    ended_at     BIGINT,
    body         TEXT NOT NULL
);
CREATE INDEX workspaces_by_conversation ON workspaces (org, conversation);
CREATE INDEX workspaces_by_end ON workspaces (ended_at) WHERE ended_at IS NOT NULL;

CREATE TABLE workspace_entries (
    workspace  TEXT NOT NULL REFERENCES workspaces (id) ON DELETE CASCADE,
    number     BIGINT NOT NULL,
    -- 1 for a removal.
    is_removal BIGINT NOT NULL,
    -- The position at which it stopped being current, and the time.
    ended_in   BIGINT,
    ended_at   BIGINT,
    body       TEXT NOT NULL,
    PRIMARY KEY (workspace, number)
);
CREATE INDEX workspace_entries_by_end ON workspace_entries (ended_at) WHERE ended_at IS NOT NULL;
