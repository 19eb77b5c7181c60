"""Find the simple commands in a line of shell. It is enough for advice, and never judges a case."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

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
_BEFORE_A_PROGRAM |= {"!", "{", "command", "nohup"}


@dataclass(slots=True)
class SimpleCommand:
    after: str
    """The operator before it, such as "&&", "|" or a new line. It is empty for the first."""
    words: list[tuple[int, str]] = field(default_factory=list)
    """Each with its offset in the text."""

    @property
    def program(self) -> tuple[int, str] | None:
        """The word that names what is run, past any assignments and keywords."""
        real = (w for w in self.words if w[1] not in _BEFORE_A_PROGRAM)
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


def can_hide_a_failure(text: str) -> bool:
    """Whether plain `sh` could end with 0 although one of the commands failed."""
    if not re.search(r"[|;\n]", text.strip()):
        return False
    operators = {command.after for command in simple_commands(text)}
    stops = re.search(r"\bset +(-\w*e|-o +errexit)", text)
    return bool(operators & {"|", "|&"} and "pipefail" not in text) or bool(
        operators & {";", "\n"} and not stops
    )
