"""Layers chosen by name or by pattern."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from workbench.errors import require


def matching(argument: str, patterns: Any, names: Iterable[str]) -> list[str]:
    """In the order of `names`. A pattern is a name, or has a shell's wildcards and ignores case."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    require(
        isinstance(patterns, list | tuple | set | frozenset)
        and all(isinstance(each, str) for each in patterns),
        f'{argument}={patterns!r:.80} must be a list of names or patterns, such as ["*norm*"].',
    )
    known, found = dict.fromkeys(names), set()
    for pattern in patterns:
        if pattern in known:
            found.add(pattern)
            continue
        matches = {name for name in known if fnmatchcase(name.lower(), pattern.lower())}
        require(
            matches,
            f"{argument}: no layer matches {pattern!r}. A pattern must match a whole name, such"
            f" as {', '.join(map(repr, list(known)[1:4] or known))}.",
        )
        found |= matches
    return [name for name in known if name in found]
