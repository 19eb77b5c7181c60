"""Read a command's shell text, in order to guard its lists or to find its programs."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_MAY_HIDE = re.compile(r"&&|!\s")
_CONDITION = re.compile(rb"(?:!\s+)?(?:(?:test|\[\[?)\s|\(\()")
_PLAIN_TEST = re.compile(rb"\[ ([\w ./*+%=!-]+) \]")
_JOINED = {"list", "pipeline", "redirected_statement", "heredoc_redirect"}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_BEFORE_A_PROGRAM = {"exec", "env", "time", "command", "nohup", "/usr/bin/env", "-u"}
_BUILT_INS = {"cd", "set", "source", ".", "echo", "printf", "test", "true", "false", ":", "exit"}
_BUILT_INS |= {"trap", "ulimit", "wait"}


class Program(NamedTuple):
    word: str
    offset: int
    """In the bytes of the text."""
    after: str
    """The operator before its command, such as "&&" or "|", or nothing."""


@lru_cache(maxsize=1024)
def guarded(text: str) -> str:
    """`bash -e` goes on after `make && ./check` or `! grep error log` has failed.

    So each such statement is followed by `(exit $?)`. That fails wherever a plain command would,
    and changes no status. A list that starts with a test is a condition, and may fail.
    """
    if not _MAY_HIDE.search(text):
        return text
    source = _encoded(text)
    insertions = [
        insertion
        for statement in _nodes(_parsed(source))
        if _may_go_unheeded(statement, source)
        for insertion in _guards(statement, source)
    ]
    for offset, added in sorted(insertions, key=lambda each: each[0])[::-1]:
        source = source[:offset] + added + source[offset:]
    return source.decode(errors="surrogateescape")


def programs(text: str) -> Iterator[Program]:
    """The word that names what each simple command runs, past any assignments and prefixes."""
    source = _encoded(text)
    for node in _nodes(_parsed(source), but="command_substitution"):
        words = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        before = ""
        for part in words if node.type == "command" else ():
            word = source[part.start_byte : part.end_byte].decode(errors="surrogateescape")
            if word not in _BEFORE_A_PROGRAM and before != "-u" and not _ASSIGNMENT.match(word):
                lead = source[: node.start_byte].rstrip(b" \t\n\\")[-2:].decode(errors="replace")
                after = next((sign for sign in ("||", "|&", "&&", "|") if lead.endswith(sign)), "")
                yield Program(word, part.start_byte, after)
                break
            before = word


def wrapped(commands: Sequence[str], wrapper: str) -> list[str]:
    """`commands`, with `wrapper` in front of the one program that is most likely under test.

    That is the last one named by a path or a variable, or else the last that is not a built-in.
    What only reads a pipe, such as `tee`, comes last of all.
    """
    ranked = [
        (
            word not in _BUILT_INS and not word.startswith("-"),
            bool(re.search(r"[/$]", word)) and not word.startswith(("/bin/", "/usr/bin/")),
            after not in ("|", "|&"),
            after != "||",
            number,
            offset,
        )
        for number, command in enumerate(commands)
        for word, offset, after in programs(command)
    ]
    *_, number, offset = max(ranked, default=(len(commands) - 1, 0))
    source = _encoded(commands[number])
    changed = source[:offset] + _encoded(f"{wrapper} ") + source[offset:]
    return [*commands[:number], changed.decode(errors="surrogateescape"), *commands[number + 1 :]]


def _may_go_unheeded(node: "Node", source: bytes) -> bool:
    """Whether it is a whole statement, after which the shell would go on."""
    if node.type not in (*_JOINED, "negated_command") or node.has_error or not node.parent:
        return False
    if node.parent.type in (*_JOINED, "negated_command", "function_definition", "ERROR"):
        return False
    in_background = node.next_sibling is not None and node.next_sibling.type == "&"
    return not in_background and bool(source[node.end_byte :].strip())


def _guards(statement: "Node", source: bytes) -> list[tuple[int, bytes]]:
    """What to insert where. Only what follows the last `||` can fail with nothing to catch it."""
    starts, is_due = [statement.start_byte], False
    for part in _parts(statement):
        if part.type in ("&&", "||"):
            starts, is_due = starts if part.type == "&&" else [], True
        elif is_due and part.type != "comment":
            starts.append(part.start_byte)
            is_due = False
    commands = list(starts)
    while len(commands) > 1 and _CONDITION.match(source, commands[0]):
        del commands[0]
    if len(commands) == 1 and not source.startswith(b"!", commands[0]):
        return []
    has_heredoc = any(part.type == "heredoc_end" for part in _parts(statement))
    guard = b"\n(exit $?)" if has_heredoc else b"; (exit $?)"
    if commands == starts:
        return [(statement.end_byte, guard)]
    return [(commands[0], b"{ "), (statement.end_byte, guard + b"; }")]


def _parts(statement: "Node") -> Iterator["Node"]:
    """Its commands and operators in a row. The parser nests them by other rules than bash."""
    stack = [statement]
    while stack:
        if (node := stack.pop()).type in _JOINED:
            stack += node.children[::-1]
        else:
            yield node


def _nodes(root: "Node", but: str = "") -> Iterator["Node"]:
    """In the order of the text, children before their parent."""
    found, stack = [], [root]
    while stack:
        found.append(node := stack.pop())
        stack += node.children if node.type != but else ()
    return reversed(found)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _parsed(source: bytes) -> "Node":
    """The parser takes the slash of `[ -d / ]` for a division, so it sees no plain operands."""
    masked = _PLAIN_TEST.sub(lambda test: b"[ %s ]" % (b"x" * len(test[1])), source)
    return _parser().parse(masked).root_node


@cache
def _parser() -> "Parser":
    import tree_sitter  # most commands have nothing to guard
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
