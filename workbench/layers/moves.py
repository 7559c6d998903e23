"""What the layers that only move data have in common."""

from collections.abc import Sequence
from functools import partial

from workbench.errors import require
from workbench.layers.record import Layer, Params
from workbench.numerics.arrays import Shape, axis_names

ELEMENT_TYPES = ("float32", "int32", "int16", "int8", "uint8")
REST = -233  # ncnn's mark for "all that is left", or "not given"

move = partial(Layer, dtypes=lambda p: ELEMENT_TYPES)


def named_lengths(shape: Shape) -> dict[str, int]:
    """c, d, h and w, with 1 for an axis that the shape lacks."""
    return dict.fromkeys("cdhw", 1) | dict(zip(axis_names(len(shape)), shape, strict=True))


def refuse(p: Params, names: Sequence[str], reason: str) -> None:
    """These parameters would have no effect, so they must not be set."""
    for name in names:
        require(not p[name], f"{name}={p[name]!r} is not accepted: {reason}.")


def refuse_expressions(p: Params) -> None:
    expressions = [name for name in p if name.endswith("_expr")]
    refuse(p, expressions, "expressions are not supported, so give the numbers")
