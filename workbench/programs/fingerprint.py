"""A key that two recordings of one reference share, so that work on the first serves the second."""

import dataclasses
from collections.abc import Hashable, Mapping
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from workbench.programs.graph import Program
from workbench.programs.primitives import Opaque


def fingerprint(program: Program) -> Hashable:
    numbers = {node: i for i, node in enumerate(program.nodes)}
    nodes = (
        (key_of(node.op), node.shape, node.where, tuple(numbers[x] for x in node.operands))
        for node in program.nodes
    )
    return (*nodes, *(numbers[node] for node in program.outputs))


def key_of(value: Any) -> Hashable:
    """What cannot be seen into, such as a user's code, equals nothing else."""
    match value:
        case None | str() | int() | float() | np.generic() | np.dtype() | np.ufunc() | type():
            return type(value), value
        case np.ndarray():
            return value.shape, value.dtype, hash(value.tobytes())
        case tuple() | list():
            return tuple(map(key_of, value))
        case Mapping():
            return key_of(list(value.items()))
        case partial():
            return key_of((value.func, value.args, value.keywords))
        case MethodType():
            return key_of((value.__func__, value.__self__))
        case FunctionType() if value.__module__.startswith("workbench."):
            held = [cell.cell_contents for cell in value.__closure__ or ()]
            held = [each for each in held if each is not value]  # it may call itself
            return value.__code__, key_of((held, value.__defaults__))
    if getattr(value, "__module__", None) == "numpy" and callable(value):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, Opaque):
        return key_of([type(value), *(getattr(value, f.name) for f in dataclasses.fields(value))])
    return object()
