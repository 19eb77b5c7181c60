"""Find the simple commands in a line of shell. It is enough for advice, and never judges a case."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

_TOKEN = re.compile(
    r"""
      (?P<ignored> [ \t]+ | \\\n | \#[^\n]* )
    | (?P<heredoc> <<(?!<) )
    | (?P<redirection> [0-9]*(?: [<>]&[0-9-]* | &?>>? | <<< | < ) )
    | (?P<operator> && | \|\| | \|&? | [;&\n()] )
    | (?P<word> (?: \\. | '[^']*' | "(?:\\.|[^"\\])*" | `[^`]*` | \$\(+[^)]*\)+ | [^\s;&|()<>] )+ )
    """,
    re.VERBOSE | re.DOTALL,
)
_MAX_CHARS = 20_000
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_BEFORE_A_PROGRAM = {"exec", "env", "time", "if", "then", "else", "elif", "while", "until", "do"}
_BEFORE_A_PROGRAM |= {"!", "{", "command", "nohup", "/usr/bin/env", "-u"}
_BUILT_INS = {"cd", "export", "set", "unset", "source", ".", "echo", "printf", "test", "[", "[["}
_BUILT_INS |= {"true", "false", ":", "exit", "trap", "ulimit", "wait", "for", "fi", "done", "}"}


@dataclass(slots=True)
class SimpleCommand:
    after: str
    """The operator before it, such as "&&", "|" or a new line. It is empty for the first."""
    words: list[tuple[int, str]] = field(default_factory=list)
    """Each with its offset in the text."""

    @property
    def program(self) -> tuple[int, str] | None:
        """The word that names what is run, past any assignments and keywords."""
        pairs = pairwise([(0, ""), *self.words])
        real = (w for before, w in pairs if w[1] not in _BEFORE_A_PROGRAM and before[1] != "-u")
        return next((word for word in real if not _ASSIGNMENT.match(word[1])), None)


def simple_commands(text: str) -> Iterator[SimpleCommand]:
    """It stops at a here-document, whose lines are not commands."""
    command, is_target = SimpleCommand(""), False
    for token in _TOKEN.finditer(text[:_MAX_CHARS]):
        if token.lastgroup == "heredoc":
            break
        if token.lastgroup == "word" and not is_target:
            command.words.append((token.start(), token[0]))
        elif token.lastgroup == "operator" and command.words:
            yield command
            command = SimpleCommand(token[0])
        if token.lastgroup != "ignored":
            is_target = token.lastgroup == "redirection" and not re.search(r"&[0-9-]+$", token[0])
    if command.words:
        yield command


def wrapped(commands: Sequence[str], wrapper: str) -> list[str]:
    """`commands`, with `wrapper` in front of the one program that is most likely under test.

    That is the last one named by a path or a variable, or else the last that is not a built-in.
    What only reads a pipe, such as `tee`, comes last of all.
    """
    programs = [
        (
            word not in _BUILT_INS and not word.startswith("-"),
            bool(re.search(r"[/$]", word)) and not word.startswith(("/bin/", "/usr/bin/")),
            not simple.after.startswith("|") or simple.after == "||",
            simple.after != "||",
            number,
            offset,
        )
        for number, command in enumerate(commands)
        for simple in simple_commands(command)
        if simple.program
        for offset, word in [simple.program]
    ]
    *_, number, offset = max(programs, default=(len(commands) - 1, 0))
    text = commands[number]
    return [
        *commands[:number],
        f"{text[:offset]}{wrapper} {text[offset:]}",
        *commands[number + 1 :],
    ]
