"""The vocabulary of numba kernels: packed tensors, LLVM vectors and arithmetic on them.

docs/kernels.md describes each name.
"""

from .maths import (
    activate,
    exp,
    fma,
    lane,
    lane_max,
    lane_sum,
    log,
    maximum,
    minimum,
    sqrt,
    tanh,
    where,
)
from .tensor import Tensor, at, gather, get, lane_ids, load, offset, put, splat, store
from .vector import Vec

__all__ = [
    "Tensor",
    "Vec",
    "activate",
    "at",
    "exp",
    "fma",
    "gather",
    "get",
    "lane",
    "lane_ids",
    "lane_max",
    "lane_sum",
    "load",
    "log",
    "maximum",
    "minimum",
    "offset",
    "put",
    "splat",
    "sqrt",
    "store",
    "tanh",
    "where",
]
