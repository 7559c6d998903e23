"""The lengths of a case's named axes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.errors import WorkbenchError, known_names, require, whole_number
from workbench.testcases.spec import Spec


def checked_sizes(sizes: Any, specs: Sequence[Spec]) -> dict[str, int]:
    require(isinstance(sizes, Mapping), f"sizes={sizes!r} must be a dict, such as {{'N': 4096}}.")
    known_names("axis", sizes, dict.fromkeys(n for spec in specs for n in spec.axes if n))
    return {name: whole_number(f"sizes[{name!r}]", n, 1) for name, n in sizes.items()}


def sizes_of(specs: Sequence[Spec], given: Mapping[str, int]) -> dict[str, int]:
    sizes = dict(given)
    for spec in specs:
        for axis, length in zip(spec.axes, spec.shape, strict=True):
            if axis and length and sizes.setdefault(axis, length) != length:
                raise WorkbenchError(
                    f"{spec.name} has {axis}={length}, but {axis} is {sizes[axis]}."
                )
    names = dict.fromkeys(axis for spec in specs for axis in spec.axes if axis)
    if missing := [axis for axis in names if axis not in sizes]:
        example = ", ".join(f"'{axis}': 64" for axis in missing)
        raise WorkbenchError(
            f"Nothing gives the length of {', '.join(missing)}. Say sizes={{{example}}}."
        )
    return {axis: sizes[axis] for axis in names}


def is_allowed(test: Callable[..., Any] | None, sizes: dict[str, int]) -> bool:
    if test is None:
        return True
    require(
        callable(test), f"such_that={test!r} must be a function, such as lambda N: N % 32 == 0."
    )
    parameters = inspect.signature(test).parameters.values()
    named = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
    known_names("axis in such_that", named, sizes)
    return bool(test(**(sizes if len(named) < len(parameters) else {n: sizes[n] for n in named})))
