"""What can be told of a user's function or module without calling it."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from workbench.references.gradient import Gradient

_DEEPEST = 4  # calls from one of the user's functions to another


def name_of(function: Any) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def parameters(function: Any) -> Mapping[str, inspect.Parameter] | None:
    """None for a function that is written in C and does not say."""
    try:
        return inspect.signature(getattr(function, "forward", function)).parameters
    except (ValueError, TypeError):
        return None


def accepts(function: Any, name: str, by_default: bool = False) -> bool:
    """`by_default` is the answer where it takes any keyword, or does not say."""
    known = parameters(function)
    is_open = known is None or any(each.kind is each.VAR_KEYWORD for each in known.values())
    return name in (known or ()) or (is_open and by_default)


def argument_names(function: Any, count: int) -> list[str]:
    every = (parameters(function) or {}).values()
    names = [each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if isinstance(function, Gradient):
        upstream = [f"grad_output{i or ''}" for i in range(function.outputs)]
        return [*argument_names(function.forward, count - len(upstream)), *upstream][:count]
    return [names[i] if i < len(names) else f"input {i}" for i in range(count)]


def uses_torch(value: Any) -> bool:
    return uses(value, "torch")


def uses(value: Any, package: str, depth: int = 0) -> bool:
    """It is that package's, or its code names something that is."""
    owners = [
        getattr(value, "__name__", "")
        if inspect.ismodule(value)
        else getattr(value, "__module__", "")
    ]
    owners += [kind.__module__ for kind in type(value).__mro__] + ["torch"] * isinstance(
        value, Gradient
    )
    if any(str(each).partition(".")[0] in (package, f"{package}lib") for each in owners):
        return True
    if depth > _DEEPEST or inspect.ismodule(value):
        return False
    if not inspect.isfunction(value):  # a partial, a module, a method or an autograd function
        inner = (getattr(value, name, None) for name in ("func", "forward", "__func__", "__self__"))
        return any(uses(each, package, depth + 1) for each in inner if callable(each))
    names = inspect.getclosurevars(value)
    return any(
        uses(x, package, depth + 1) for x in (*names.nonlocals.values(), *names.globals.values())
    )
