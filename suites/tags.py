"""Read the expression of `--tag`, such as "comm and not (slow or flaky)"."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from npuflow.suites.errors import InputError

_TOKEN = re.compile(r"""[()]|"[^"]*"|'[^']*'|[^\s()]+""")
_MAX_TOKENS = 10_000
_MAX_DEPTH = 50

_Test = Callable[[Collection[str]], bool]


@dataclass(frozen=True, slots=True)
class TagExpression:
    tags: tuple[str, ...]
    """Every tag that it names."""
    matches: _Test


def parse_tags(text: str) -> TagExpression:
    """`not` binds first, then `and`, then `or`. Quotes keep a tag with spaces together."""
    parser = _Parser(text)
    matches = parser.any_of(0)
    if parser.tokens:
        raise parser.error(f'expected "and" or "or" before "{parser.tokens[-1]}"')
    return TagExpression(tuple(dict.fromkeys(parser.tags)), matches)


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = " ".join(text.split())[:200]
        self.tokens: list[str] = _TOKEN.findall(text)[::-1]
        self.tags: list[str] = []
        if len(self.tokens) > _MAX_TOKENS:
            raise self.error(f"it has over {_MAX_TOKENS:,} words")

    def error(self, cause: str) -> InputError:
        return InputError(f'--tag "{self._text}": {cause}. Write it as in "comm and not slow".')

    def any_of(self, depth: int) -> _Test:
        parts = [self._all_of(depth)]
        while self._take("or"):
            parts.append(self._all_of(depth))
        return lambda tags: any(part(tags) for part in parts)

    def _all_of(self, depth: int) -> _Test:
        parts = [self._one(depth)]
        while self._take("and"):
            parts.append(self._one(depth))
        return lambda tags: all(part(tags) for part in parts)

    def _one(self, depth: int) -> _Test:
        if depth > _MAX_DEPTH:
            raise self.error(f"it is nested more than {_MAX_DEPTH} deep")
        if self._take("not"):
            inner = self._one(depth + 1)
            return lambda tags: not inner(tags)
        if self._take("("):
            inner = self.any_of(depth + 1)
            if not self._take(")"):
                raise self.error('a ")" is missing')
            return inner
        if not self.tokens or self.tokens[-1].lower() in ("and", "or", ")"):
            where = f'before "{self.tokens[-1]}"' if self.tokens else "at the end"
            raise self.error(f"a tag is missing {where}")
        tag = self.tokens.pop().strip("\"'")
        self.tags.append(tag)
        return lambda tags: tag in tags

    def _take(self, word: str) -> bool:
        found = bool(self.tokens) and self.tokens[-1].lower() == word
        if found:
            self.tokens.pop()
        return found
