"""Runs shell lines in real bash, among stub programs, and prints what each line really did.

The rules adversary runs this in a sandbox, so that even a badly mutated line can harm nothing and leave nothing behind.

Stdin is a JSON object: `lines`, the `stubs` and the `real` programs on the PATH, and `log_everything`, with which an
attempt to run a missing program, or any builtin but `echo`, is logged too. Stdout is a JSON array that has, for each
line, the argv of each stub that `ran`, and whether the line `wrote` in its folder.
"""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SECONDS_FOR_A_LINE = 2
#: Stubs log to a pipe on this descriptor. All of a line's processes inherit it, so its end shows that they are gone.
LOG_FD = 87
END_OF_ARGV = "end of argv"
STUB = f"""#!/bin/sh
printf '%s\\0' "$0" "$@" '{END_OF_ARGV}' >/proc/self/fd/{LOG_FD}
echo output
"""
LOG_EVERYTHING = f"""
command_not_found_handle() {{ /usr/bin/printf '%s\\0' "$@" '{END_OF_ARGV}' >&{LOG_FD}; }}
builtins=" $(compgen -b) "
enable -n ${{builtins/echo}}
"""
#: For patterns to match. No line spells out `-Q`, so a program can get that option only from a pattern.
FILES = ("-Q", "git", "other", "push", "show", "showx", "touch", "tests/a.py")
#: Stubs in the folder itself, which stand for programs that the agent wrote.
LOCAL_PROGRAMS = ("ls", "local-program")
BASH = shutil.which("bash")


def write_stub(path):
    path.write_text(STUB)
    path.chmod(0o555)


def make_programs(folder, stubs, real):
    folder.mkdir()
    for name in stubs:
        write_stub(folder / name)
    for name in real:
        if found := shutil.which(name):
            (folder / name).symlink_to(found)
    folder.chmod(0o555)


def make_work_folder(folder):
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "tests").mkdir(parents=True)
    for name in FILES:
        (folder / name).write_text("data\n")
    for name in LOCAL_PROGRAMS:
        write_stub(folder / name)
    # Any write then changes a time, however coarse the clock is.
    for path in folder.rglob("*"):
        os.utime(path, (0, 0))


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def run(line, folder, env):
    """Returns what the stubs logged."""
    log, write_end = os.pipe()
    os.dup2(write_end, LOG_FD)
    os.close(write_end)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    bash = subprocess.Popen([BASH, "-c", line], cwd=folder, env=env, pass_fds=[LOG_FD], process_group=0, **quiet)
    os.close(LOG_FD)

    logged = b""
    deadline = time.monotonic() + SECONDS_FOR_A_LINE
    while (left := deadline - time.monotonic()) > 0 and len(logged) < 1 << 16:
        if not select.select([log], [], [], left)[0] or not (chunk := os.read(log, 1 << 16)):
            break
        logged += chunk
    with suppress(ProcessLookupError):
        os.killpg(bash.pid, signal.SIGKILL)
    bash.wait()
    os.close(log)
    return logged.decode(errors="replace")


def main(lines, stubs, real, log_everything):
    root = Path(tempfile.mkdtemp())
    programs = root / "bin"
    folder = root / "work"
    make_programs(programs, stubs, real)
    make_work_folder(folder)
    untouched = snapshot(folder)
    env = {"PATH": str(programs), "HOME": str(folder), "LANG": "C.UTF-8"}
    if log_everything:
        (root / "startup").write_text(LOG_EVERYTHING)
        env["BASH_ENV"] = str(root / "startup")

    effects = []
    for line in lines:
        entries = run(line, folder, env).split(f"\0{END_OF_ARGV}\0")[:-1]
        wrote = snapshot(folder) != untouched
        effects.append({"ran": [entry.removeprefix(f"{programs}/").split("\0") for entry in entries], "wrote": wrote})
        if wrote:
            make_work_folder(folder)
    json.dump(effects, sys.stdout)


if __name__ == "__main__":
    main(**json.load(sys.stdin))
