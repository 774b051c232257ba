-- Indexes on what only a call's JSON holds. A query must spell the condition as it stands here.
CREATE INDEX tool_calls_exited_non_zero ON tool_calls (id)
    WHERE outcome || '' = 'exited' AND body ->> '$.result.exit.code' <> 0;

-- The trigrams of each command, under its call's rowid. The daemon adds them in batches, apart from any command's path.
CREATE VIRTUAL TABLE command_text USING fts5 (line, content = '', contentless_delete = 1, tokenize = 'trigram');
CREATE TRIGGER forget_command_text AFTER DELETE ON tool_calls BEGIN
    DELETE FROM command_text WHERE rowid = old.rowid;
END;
