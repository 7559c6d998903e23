"""Arguments and results that nest tuples, lists and dicts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list | Mapping):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(branch)
    else:
        yield tree


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """A branch in which nothing changes stays the object that it was."""
    if not isinstance(tree, tuple | list | Mapping):
        return change(tree)
    old = list(tree.values() if isinstance(tree, Mapping) else tree)
    new = [mapped(change, branch) for branch in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return tree
    if isinstance(tree, Mapping):
        return dict(zip(tree, new, strict=True))
    return type(tree)(*new) if hasattr(tree, "_fields") else type(tree)(new)
