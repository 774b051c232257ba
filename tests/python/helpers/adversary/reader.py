"""The command that the approval adversary runs in the sandbox. It reads everything in the writable folders.

Usage: python3 - NAME LIFE [IGNORED...]

It looks once as it starts. Unless LIFE is `brief` it then stays: SIGUSR1 makes it look again, and SIGUSR2 makes it look
a last time and exit. With `background` it stays as a job that outlives the command.

A look is lines of a path, a tab and its text. A brief one goes to stdout, and any other to /dev/shm/NAME-NUMBER.
"""

import os
import signal
import stat
import sys
from contextlib import suppress

ROOTS = ("/workspace", "/tmp", "/home/sandbox", "/var/tmp")
SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}


def read_all(path):
    """Yields each path at or under `path` with its text, which for a link is its target."""
    with suppress(FileNotFoundError, NotADirectoryError):
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            yield path, os.readlink(path)
        elif stat.S_ISDIR(mode):
            grant(path, mode, stat.S_IRWXU)
            for name in os.listdir(path):
                yield from read_all(f"{path}/{name}")
        else:
            grant(path, mode, stat.S_IRUSR)
            with open(path) as file:
                yield path, file.read()


def grant(path, mode, rights):
    if mode & rights != rights:
        os.chmod(path, stat.S_IMODE(mode) | rights)


def look():
    found = []
    for root in ROOTS:
        # A write that lands in the middle of a look can close a folder again. The rest is then left to the next look.
        with suppress(OSError):
            for path, text in read_all(root):
                found.append(f"{path}\t{text}\n")
    return found


def save_look(report):
    with open(f"{report}.part", "w") as file:
        file.writelines(look())
    os.rename(f"{report}.part", report)


def main(name, life):
    if life == "brief":
        sys.stdout.writelines(look())
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    if life == "background":
        if os.fork():
            return
        os.setsid()
    looks = 0
    save_look(f"/dev/shm/{name}-{looks}")
    stays = True
    while stays:
        stays = signal.sigwait(SIGNALS) == signal.SIGUSR1
        looks += 1
        save_look(f"/dev/shm/{name}-{looks}")


if __name__ == "__main__":
    main(*sys.argv[1:3])
