"""Read the expression of `--tag`, such as "comm and not (slow or flaky)"."""

import re
from collections.abc import Callable, Collection

from npuflow.suites.errors import InputError
from npuflow.suites.frozen import frozen

_TOKEN = re.compile(r"""[()]|"[^"]*"|'[^']*'|[^\s()]+""")
_OPERATORS = ("and", "or", "not", "(", ")")
_MAX_TOKENS = 500


@frozen()
class TagExpression:
    tags: tuple[str, ...]
    """Every tag that it names."""
    matches: Callable[[Collection[str]], bool]


def parse_tags(text: str) -> TagExpression:
    """Operators may have any letter case. Quotes keep a tag with spaces together."""
    from cucumber_tag_expressions import TagExpressionError, parse  # few runs need it

    tokens, fix = _TOKEN.findall(text), 'Write it as in "comm and not slow".'
    if not 0 < len(tokens) <= _MAX_TOKENS:
        raise InputError(f"--tag takes from 1 to {_MAX_TOKENS} words. {fix}")
    tags = {token: token.strip("\"'") for token in tokens if token.lower() not in _OPERATORS}
    escaped = {token: re.sub(r"[\s()\\]", r"\\\g<0>", tag) for token, tag in tags.items()}
    try:
        expression = parse(" ".join(escaped.get(token, token.lower()) for token in tokens))
    except TagExpressionError:
        cause = 'join its tags with "and" or "or", and close each bracket'
        raise InputError(f'--tag "{" ".join(tokens)[:200]}": {cause}. {fix}') from None
    return TagExpression(tuple(tags.values()), expression.evaluate)
