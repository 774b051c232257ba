"""Usage: python3 - SEED COUNT. Does that many random file operations, and prints how each went and then the tree."""

import errno
import hashlib
import os
import random
import stat
import sys

ROOTS = (b"/workspace", b"/workspace", b"/workspace", b"/tmp", b"/home/sandbox")
NAMES = (b"a", b"b", b"c", b"d", b"with space", b"line\nbreak", b"\xff\xfe", b"-rf", b".wh.a", b"x:y,z\\")
dice = random.Random(sys.argv[1])


def walk(path):
    """It opens a closed folder for as long as it takes to look."""
    found = os.lstat(path)
    yield path, found
    if stat.S_ISDIR(found.st_mode):
        is_closed = found.st_mode & 0o500 != 0o500
        if is_closed:
            os.chmod(path, 0o700)
        for name in sorted(os.listdir(path)):
            yield from walk(path + b"/" + name)
        if is_closed:
            os.chmod(path, stat.S_IMODE(found.st_mode))


def existing(root, is_kind=lambda mode: True):
    paths = [path for path, found in list(walk(root))[1:] if is_kind(found.st_mode)]
    return dice.choice(paths) if paths else fresh(root)


def fresh(root):
    folders = [path for path, found in walk(root) if stat.S_ISDIR(found.st_mode) and path.count(b"/") < 5]
    return dice.choice(folders) + b"/" + dice.choice(NAMES)


def write(path, flags, offset=0, size=None):
    file = os.open(path, flags | os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
    os.pwrite(file, dice.randbytes(dice.choice((0, 5, 5000)) if size is None else size), offset)
    os.close(file)


def replace_folder(root, make):
    """It removes in sorted order, so a refusal half-way leaves the same files on any file system."""
    folder = existing(root, stat.S_ISDIR)
    for path, found in reversed(list(walk(folder))):
        (os.rmdir if stat.S_ISDIR(found.st_mode) else os.unlink)(path)
    make(folder)


def replace_file(root):
    file = existing(root, stat.S_ISREG)
    os.unlink(file)
    os.mkdir(file)


def swap_folders(root):
    one, other = existing(root, stat.S_ISDIR), existing(root, stat.S_ISDIR)
    os.rename(one, root + b"/aside")
    os.rename(other, one)
    os.rename(root + b"/aside", other)


OPERATIONS = (
    *[lambda root: write(fresh(root), os.O_CREAT | os.O_TRUNC)] * 5,
    *[lambda root: os.mkdir(fresh(root))] * 4,
    *[lambda root: os.rename(existing(root, stat.S_ISDIR), fresh(root))] * 2,
    *[lambda root: os.link(existing(root, stat.S_ISREG), fresh(root))] * 2,
    *[lambda root: write(existing(root, stat.S_ISREG), 0, size=3)] * 2,
    lambda root: os.rename(existing(root), existing(root)),
    lambda root: os.rename(existing(root), fresh(root)),
    lambda root: write(existing(root, stat.S_ISREG), 0, size=0),
    lambda root: write(fresh(root), os.O_CREAT, offset=8 << 20, size=1),
    lambda root: os.truncate(existing(root, stat.S_ISREG), dice.choice((0, 2, 1 << 20))),
    lambda root: os.symlink(dice.choice((*NAMES, b"/etc", b"../..")), fresh(root)),
    lambda root: os.mkfifo(fresh(root)),
    lambda root: os.unlink(existing(root)),
    lambda root: os.chmod(existing(root, stat.S_ISREG), dice.choice((0o755, 0o600, 0o444))),
    lambda root: os.chmod(existing(root, stat.S_ISDIR), dice.choice((0o755, 0o700, 0o1777, 0o555, 0))),
    lambda root: os.utime(existing(root, stat.S_ISREG), (1, dice.randrange(1000))),
    lambda root: os.setxattr(existing(root), "user.note", dice.randbytes(4), follow_symlinks=False),
    lambda root: replace_folder(root, lambda path: write(path, os.O_CREAT)),
    lambda root: replace_folder(root, os.mkdir),
    replace_file,
    swap_folders,
)


def print_tree():
    first_names = {}
    for path, found in (entry for root in sorted(set(ROOTS)) for entry in walk(root)):
        facts = [stat.filemode(found.st_mode)]
        if stat.S_ISREG(found.st_mode):
            with open(path, "rb") as file:
                facts.append(hashlib.sha256(file.read()).hexdigest()[:12])
            facts += [found.st_nlink, first_names.setdefault((found.st_dev, found.st_ino), path)]
            # An overlay may fill up to 1 MiB of a hole that follows data.
            facts += [min(found.st_mtime, 1000), found.st_blocks * 512 < 4 << 20]
        elif stat.S_ISLNK(found.st_mode):
            facts.append(os.readlink(path))
        if not stat.S_ISLNK(found.st_mode) and found.st_mode & 0o400:
            facts += [os.getxattr(path, name) for name in os.listxattr(path)]
        print(path, *facts)


for _ in range(int(sys.argv[2])):
    try:
        dice.choice(OPERATIONS)(dice.choice(ROOTS))
        print("done", end=" ")
    except OSError as error:
        print(errno.errorcode.get(error.errno), end=" ")
print()
print_tree()
