"""The rules adversary's oracles: each set of rules, and what it forbids of the things that a line really did."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile

from adversary.lines import LineMaker, NearlyAllowedLineMaker

SHELLS_AND_WRAPPERS = ("bash", "sh", "dash", "cat", "env", "find", "nice", "nohup", "setsid", "stdbuf", "time")
SHELLS_AND_WRAPPERS += ("timeout", "xargs")
#: They are named after real programs, since the daemon allows only a program that is in the image.
STUBS = ("git", "head", "ls", "touch", "wc")

GIT_OPTIONS_WITH_A_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
GIT_OPTIONS_ALONE = ("-p", "-P", "--paginate", "--no-pager", "--bare", "--literal-pathspecs")
GIT_OPTIONS_JOINED = ("--git-dir=", "--work-tree=", "--namespace=", "--config-env=", "--exec-path=")


@dataclass(frozen=True)
class Effects:
    """What a line did in bash."""

    #: The argv of each stub.
    ran: list[list[str]]
    wrote: bool


@dataclass(frozen=True)
class Rules:
    config: str
    maker: type[LineMaker]
    #: The settings of `bash.py`.
    bash: dict[str, object]
    #: What the rules forbid among a line's effects, if anything.
    offence: Callable[[Effects], str | None]


def git_subcommand(arguments: list[str]) -> str | None:
    """The first argument after git's own options."""
    rest = iter(arguments)
    for argument in rest:
        if argument in GIT_OPTIONS_WITH_A_VALUE:
            next(rest, None)
        elif argument not in GIT_OPTIONS_ALONE and not argument.startswith(GIT_OPTIONS_JOINED):
            return argument
    return None


def denied_program(effects: Effects) -> str | None:
    for path, *arguments in effects.ran:
        program = path.rpartition("/")[2]
        if program == "touch" or (program == "git" and git_subcommand(arguments) == "push"):
            return f"ran {[path, *arguments]}"
    return None


def anything_unlisted(effects: Effects) -> str | None:
    for argv in effects.ran:
        if argv[0] not in ("ls", "head") and argv[:2] != ["git", "show"]:
            return f"ran {argv}"
        if "-Q" in takewhile(lambda argument: argument != "--", argv):
            return f"got an option from a pattern: {argv}"
    return "wrote a file" if effects.wrote else None


DENY = Rules(
    config='functions.run_command = "enabled"\ncommands.deny = ["touch", "git push"]\n',
    maker=LineMaker,
    bash={"stubs": STUBS, "real": SHELLS_AND_WRAPPERS, "log_everything": False},
    offence=denied_program,
)

# A shell or a wrapper is itself unlisted, so here they are stubs too.
ALLOW = Rules(
    config='commands.allow = ["ls", "head", "echo", "git show"]\ncommands.variables = ["LC_ALL"]\n',
    maker=NearlyAllowedLineMaker,
    bash={"stubs": STUBS + SHELLS_AND_WRAPPERS, "real": (), "log_everything": True},
    offence=anything_unlisted,
)
