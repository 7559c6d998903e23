"""A program's outputs in float64, worked out on the GPU that holds the user's tensors."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array
from workbench.programs.graph import Node, Program, as_matrices
from workbench.programs.primitives import (
    ANNOTATIONS,
    Add,
    Constant,
    Function,
    Input,
    Move,
    Multiply,
    Products,
    Reduce,
)
from workbench.programs.values import Feeds, freeing, outputs_of, value_of

# PyTorch has these under numpy's names, with the same meaning.
_SAME = (np.exp, np.log, np.sqrt, np.tanh, np.abs, np.negative, np.divide, np.maximum, np.minimum)
_SMALL = 1 << 20  # elements of one node
_REDUCTIONS = {"sum": "sum", "max": "amax", "min": "amin"}


def hand_on(program: Program, feeds: Feeds, outputs: list[Array]) -> None:
    """To the next `outputs_on`, if that is for the same arrays. They must not change meanwhile."""
    if program.largest > _SMALL:
        program.known["outputs"] = feeds, outputs


def outputs_on(gpu: str | None, program: Program, feeds: Feeds) -> list[Array]:
    """A small program is not worth the trip."""
    fed, outputs = program.known.pop("outputs", ({}, []))
    if fed and all(_place(x) == _place(feeds[key]) for key, x in fed.items()):
        return outputs
    if gpu and program.largest > _SMALL:
        import torch

        with suppress(torch.OutOfMemoryError):  # the user's model may fill it
            if torch.cuda.is_available():
                return in_pytorch(gpu, program, feeds)
    return outputs_of(program, feeds)


def _place(array: Array) -> Any:
    return array.ctypes.data, array.shape, array.strides, array.dtype


def in_pytorch(device: str, program: Program, feeds: Feeds) -> list[Array]:
    """What has no rule here goes to the host and back."""
    import torch

    def sent(array: Array) -> Any:
        return torch.tensor(np.asarray(array, order="C"), device=device).double()

    def compute(node: Node, xs: Sequence[Any]) -> Any:
        match node.op:
            case Input(key):
                return sent(feeds[key])
            case Constant(value):
                return sent(value)
            case Add() | Multiply():
                return value_of(node, xs)
            case Products(function) if function is as_matrices:
                return value_of(node, xs)
            case Function(_, function) if function in _SAME:
                return getattr(torch, function.__name__)(*xs)
            case Reduce(how, axes) if how in _REDUCTIONS:
                return getattr(xs[0], _REDUCTIONS[how])(tuple(axes), keepdim=True)
            case Move() if view := _as_a_view(node):
                flat = xs[0].contiguous()
                return flat.as_strided(node.shape, view[0], flat.storage_offset() + view[1])
            case op if isinstance(op, ANNOTATIONS):
                return xs[0]
        with np.errstate(all="ignore"):
            return sent(value_of(node, [x.cpu().numpy() for x in xs]))

    return [y.cpu().numpy() for y in freeing(program, compute)]


def _as_a_view(node: Node) -> tuple[Sequence[int], int] | None:
    """Its strides and its offset in its operand. The blank is never touched, so it takes no memory."""
    blanks = [np.empty(x.shape, np.int8) for x in node.operands]
    view = node.op.rearrange(*blanks)
    if len(blanks) > 1 or view.base is None or not np.may_share_memory(view, blanks[0]):
        return None
    offset = view.ctypes.data - blanks[0].ctypes.data
    return (view.strides, offset) if min(view.strides, default=0) >= 0 else None
