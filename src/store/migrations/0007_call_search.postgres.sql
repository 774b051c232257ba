-- Indexes on what only a call's JSON holds. A query must spell the condition as it stands here.

-- PostgreSQL's text holds no NUL.
CREATE FUNCTION call_part(body TEXT, path TEXT[]) RETURNS JSON LANGUAGE SQL IMMUTABLE PARALLEL SAFE
    RETURN CAST(replace(body, '\u0000', '\u0020') AS JSON) #> path;

CREATE INDEX tool_calls_exited_non_zero ON tool_calls (id)
    WHERE outcome || '' = 'exited' AND CAST(call_part(body, '{result,exit,code}') AS TEXT) <> '0';

CREATE FUNCTION command_line(body TEXT) RETURNS TEXT LANGUAGE SQL IMMUTABLE PARALLEL SAFE
    RETURN left(COALESCE(
        call_part(body, '{request,run_command,program,shell}') #>> '{}',
        array_to_string(ARRAY(SELECT json_array_elements_text(call_part(body, '{request,run_command,program,argv}'))), ' ')
    ), 4096);

DO $$ BEGIN
    CREATE EXTENSION IF NOT EXISTS pg_trgm;
    CREATE INDEX tool_calls_by_command ON tool_calls USING gin (command_line(body) gin_trgm_ops);
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'a search for text in commands will read every call, since pg_trgm cannot be used: %', SQLERRM;
END $$;
