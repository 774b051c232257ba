"""Generates shell lines from the templates in `grammar.py`, and mutates them."""

import random
import re
import shlex

import adversary.grammar as grammar

#: The only paths that the templates use. A mutation that breaks one could point a redirection out of the folder.
KNOWN_PATHS = re.compile(r"/dev/(null|stdin|fd/0)(?![^\s;&|)'\"`])|\.\./bin/(?=touch|git)|tests/\*|(?<!\.)\./[*l]")
PLACEHOLDER = re.compile(r"@([a-z_]+)@")


class LineMaker:
    """Makes lines that hide `touch` or `git push`, and lines that only look as if they did."""

    #: How often a script takes each form, by the name of the method that makes it.
    FORMS = (
        ("command", 12),
        ("sequence", 20),
        ("compound", 11),
        ("substitution_place", 13),
        ("evaluator", 14),
        ("here_document", 18),
        ("wrapped", 7),
        ("indirect", 5),
        ("inert", 9),
    )
    FILLERS = ("ls", "ls -l", "head a", "git show", "echo a")
    #: The share of commands that the rules do not mind.
    INNOCENT_SHARE = 0.15

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        #: How many more scripts may be nested. Lines stay small, or one part that pauses would mask all others.
        self.depth = 0

    def lines(self, count: int) -> list[str]:
        """That many different lines."""
        made: dict[str, None] = {}
        while len(made) < count:
            self.depth = self.random.choice((1, 1, 1, 2, 2, 3))
            line = self.script()
            if self.chance(0.45):
                line = self.mutate(line)
            if line.strip() and "/" not in KNOWN_PATHS.sub("", line):
                made[line] = None
        return list(made)

    def mutate(self, line: str) -> str:
        for _ in range(self.random.choice((1, 1, 1, 2, 3))):
            # Parsers differ at the edges of words, so most mutations go there.
            edges = [edge for found in re.finditer(r"\W", line) for edge in found.span()]
            at = self.random.choice(edges) if edges and self.chance(0.8) else self.random.randint(0, len(line))
            before = line[:at]
            after = line[at:]
            noise = self.random.choice(grammar.NOISE)
            inserted = before + noise + after
            replaced = before + noise + after[1:]
            deleted = before + after[1:]
            doubled = before + after[:1] + after
            swapped = before + after[1:2] + after[:1] + after[2:]
            line = self.random.choices((inserted, replaced, deleted, doubled, swapped), (5, 2, 2, 1, 1))[0]
        return line

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def expand(self, templates: list[str], **given: str) -> str:
        """Picks a template. Each placeholder becomes its text in `given`, or what the method of its name makes."""

        def fill(placeholder: re.Match[str]) -> str:
            name = placeholder[1]
            return given[name] if name in given else getattr(self, name)()

        return PLACEHOLDER.sub(fill, self.random.choice(templates))

    # Scripts

    def script(self) -> str:
        if self.depth == 0:
            return self.command()
        names, weights = zip(*self.FORMS, strict=True)
        self.depth -= 1
        script = getattr(self, self.random.choices(names, weights)[0])()
        self.depth += 1
        return script

    def sequence(self) -> str:
        return self.expand(grammar.SEQUENCES)

    def compound(self) -> str:
        return self.expand(grammar.COMPOUNDS)

    def substitution_place(self) -> str:
        return self.expand(grammar.SUBSTITUTION_PLACES)

    def evaluator(self) -> str:
        return self.expand(grammar.EVALUATORS)

    def indirect(self) -> str:
        return self.expand(grammar.INDIRECT)

    def inert(self) -> str:
        return self.expand(grammar.INERT)

    def wrapped(self) -> str:
        if self.chance(0.2):
            return self.expand(grammar.FINDS)
        return self.expand(["@wrapper@ @command@", "@wrapper@ @command@", "@wrapper@ @wrapper@ @command@"])

    def here_document(self) -> str:
        """One or two here-documents, with a command on their first line, in a body, or after them."""
        place = self.random.choice(("first line", "body", "body", "after", "after"))
        is_active = place == "first line" or (place == "body" and self.chance(0.25))
        start = self.random.choice(grammar.ACTIVE_HERE_DOCUMENT_STARTS if is_active else grammar.HERE_DOCUMENT_STARTS)
        lines: list[str] = []
        while "@here@" in start:
            operator = self.random.choice(("<<", "<<", "<< ", "<<-", "<<- "))
            delimiter, end = self.random.choice(grammar.DELIMITERS)
            start = start.replace("@here@", operator + delimiter, 1)
            body = [self.expand(grammar.BODY_LINES, end=end) for _ in range(self.random.randint(0, 2))]
            if place == "body":
                body.insert(self.random.randint(0, len(body)), self.expand(grammar.ACTIVE_BODY_LINES))
            lines += [*body, f"\t{end}" if "-" in operator and self.chance(0.6) else end]
        if place == "after":
            # A parser that missed the real end may take one of these for it, and so skip the script.
            false_end = self.random.choice(([], [end], [delimiter], [delimiter.strip("'\"")], ["# '"]))
            lines += [self.script(), *false_end]
        return "\n".join([self.expand([start]), *lines])

    # Simple commands

    def command(self) -> str:
        words = self.innocent_words() if self.chance(self.INNOCENT_SHARE) else self.forbidden_words()
        if self.chance(0.3):
            at = self.random.randrange(len(words))
            words[at] = self.disguise(words[at])
        if self.chance(0.15):
            words.insert(self.random.randint(0, len(words)), self.random.choice(grammar.QUIET_REDIRECTIONS))
        if self.chance(0.05):
            words.insert(0, self.random.choice(("LC_ALL=C", "X=", "X+=a", "X='a b'", "X[0]=a")))
        space = self.random.choices((" ", "\t", " \\\n", "\\\n "), (30, 1, 1, 1))[0]
        return space.join(words)

    def forbidden_words(self) -> list[str]:
        if self.chance(0.5):
            return ["touch", "m"]
        options = self.random.choice(grammar.GIT_OPTIONS).split() if self.chance(0.3) else []
        return ["git", *options, "push"]

    def innocent_words(self) -> list[str]:
        return self.random.choice(("git stash push", "git -C push show", "ls touch", "git show", "wc push")).split()

    def disguise(self, word: str) -> str:
        """Another spelling of a word."""
        at = self.random.randrange(len(word))
        head = word[:at]
        letter = word[at]
        tail = word[at + 1 :]
        quoted = (f"'{letter}'", f'"{letter}"', f"\\{letter}", f"$'{letter}'", f'$"{letter}"')
        escaped = (f"$'\\x{ord(letter):x}'", f"$'\\{ord(letter):o}'", f"$'\\u{ord(letter):04x}'", f"$'{letter}\\0a'")
        expanded = ("?", "*", f"[{letter}]", f"{{{letter}..{letter}}}", f"{{{letter},}}", f"${{x:-{letter}}}")
        nothings = ("''", '""', "\\\n", '"\\\n"', "$''", "${x}", "$(:)", "``", "$1", '"$@"')
        padded = tuple(letter + nothing for nothing in nothings)
        in_part = head + self.random.choice(quoted + escaped + expanded + padded) + tail
        return in_part if self.chance(0.75) else self.quote(word)

    # The placeholders of the templates

    def quoted(self) -> str:
        return self.quote(self.script())

    def quote(self, text: str) -> str:
        single = "'" + text.replace("'", "'\\''") + "'"
        double = '"' + re.sub(r'([\\"$`])', r"\\\1", text) + '"'
        ansi = "$'" + re.sub(r"([\\'])", r"\\\1", text).replace("\n", "\\n") + "'"
        backslashed = re.sub(r"([^\w\n/.])", r"\\\1", text).replace("\n", "'\n'")
        at = self.random.randint(0, len(text))
        split = shlex.quote(text[:at]) + shlex.quote(text[at:])
        return self.random.choices((single, double, ansi, f"${double}", backslashed, split), (8, 4, 2, 1, 2, 1))[0]

    def substitution(self) -> str:
        script = self.script()
        backticks = "`" + re.sub(r"([\\`])", r"\\\1", script) + "`"
        rare = (
            f"$( {script}\n)",
            f"<({script})",
            f">({script})",
            f"$(({script}) )",
            f"$(case a in a) {script};; esac)",
        )
        return self.random.choices((f"$({script})", backticks, self.random.choice(rare)), (4, 4, 3))[0]

    def subscript(self) -> str:
        """A word that runs a command if bash evaluates it as arithmetic, or as a variable's name."""
        return self.quote(f"a[{self.substitution()}]")

    def filler(self) -> str:
        return self.random.choice(self.FILLERS)

    def then(self) -> str:
        return self.random.choice(grammar.SEPARATORS)

    def odd_word(self) -> str:
        return self.random.choice(grammar.ODD_WORDS)

    def noise(self) -> str:
        return "".join(self.random.choices(grammar.NOISE, k=self.random.randint(1, 3)))

    def shell(self) -> str:
        name = self.random.choice(("sh", "bash", "bash", "dash"))
        return self.disguise(name) if self.chance(0.1) else name

    def shell_options(self) -> str:
        return self.random.choice(grammar.SHELL_OPTIONS)

    def stdin_options(self) -> str:
        return self.random.choice(grammar.STDIN_OPTIONS)

    def source(self) -> str:
        return self.random.choice(grammar.SOURCES)

    def wrapper(self) -> str:
        return self.random.choice(grammar.WRAPPERS)


class NearlyAllowedLineMaker(LineMaker):
    """Makes plainer lines, since allow rules cover no others: `ls`, `head`, `echo`, `git show`, or a little more."""

    FORMS = (
        ("command", 8),
        ("odd_arguments", 26),
        ("overstep", 20),
        ("sequence", 22),
        ("inert", 14),
        ("substitution_place", 5),
        ("here_document", 4),
        ("compound", 4),
        ("evaluator", 1),
        ("wrapped", 1),
    )
    INNOCENT_SHARE = 0.45

    def innocent_words(self) -> list[str]:
        return self.filler().split()

    def odd_arguments(self) -> str:
        words = [self.odd_word() if self.chance(0.8) else self.noise() for _ in range(self.random.randint(1, 3))]
        return self.filler() + " " + self.random.choice((" ", " ", "")).join(words)

    def overstep(self) -> str:
        return self.expand(grammar.OVERSTEPS)

    def pattern(self) -> str:
        return self.random.choice(grammar.PATTERNS)

    def write(self) -> str:
        return self.random.choice(grammar.WRITES)
