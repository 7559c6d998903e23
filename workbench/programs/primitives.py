"""What a node of a program can do. values.py, noise.py and mutants.py each have a table over these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import Format
from workbench.numerics.scaled import Scaled


@dataclass(frozen=True, eq=False)
class Input:
    key: int | str  # an input's index or a weight's name
    name: str = ""  # the user's, with those of its axes
    axes: tuple[str, ...] = ()
    dtype: str = ""  # where the user gave one


@dataclass(frozen=True, eq=False)
class Constant:
    value: Array
    name: str = ""


@dataclass(frozen=True, eq=False)
class Move:
    """Index, reshape, join, repeat or pad with zeros. It must work on arrays of any type."""

    rearrange: Callable[..., Array]


@dataclass(frozen=True, eq=False)
class Add:
    sign: int = 1  # of the second operand


@dataclass(frozen=True, eq=False)
class Multiply:
    pass


@dataclass(frozen=True, eq=False)
class Function:
    """A function of each element. With no `ulps` it does not round, as a floor or a comparison."""

    name: str
    function: Callable[..., Array]
    ulps: float = 0.0  # that OpenCL allows it
    floor: float = 0.0  # usual formulas are no more accurate at a smaller result than at this one
    fast: float | None = None  # the same for a fast form of it, if engines have one
    positive: bool = False  # it is never negative


@dataclass(frozen=True, eq=False)
class Reduce:
    """Along `axes`, which are kept with length 1. Each has what its index is called."""

    how: Literal["sum", "max", "min", "prod"]
    axes: Mapping[int, str]
    running: bool = False  # a kernel may keep a running mean, which rounds at every term


@dataclass(frozen=True, eq=False)
class Products:
    """Sums of products of two operands, which start from a third if there is one.

    `function(a, b, start, product)` arranges them as matrices for `product(a, b, start)`.
    """

    function: Callable[..., Array]
    axes: Mapping[int, str]  # those of the first operand that number the terms
    integer: bool = False  # the sums are exact
    has_factors: bool = True  # if not, the second operand is 1: these are running or scattered sums
    dilations: Shape | None = None  # of a convolution that a Winograd transform can compute
    has_samples: bool = False  # its first axis is a batch, which only the second operand has


@dataclass(frozen=True, eq=False)
class Quantize:
    """The values that a scaled format keeps of its operand."""

    format: Scaled
    rounding: str | None = None


@dataclass(frozen=True, eq=False)
class Via:
    """The first operand, which a kernel may reach through a rounded number as large as the second."""

    stored: bool  # that number may go through storage too
    format: Format | None = None  # or through this, as the reference's own cast does


@dataclass(frozen=True, eq=False)
class Either:
    """The first operand. The second is another usual formula for it."""


@dataclass(frozen=True, eq=False)
class Given:
    """Its operand, whose error has no effect on the result, as with the shift in a softmax."""


@dataclass(frozen=True, eq=False)
class Wide:
    """Its operand, which is worked out in float32 at any precision, as folded weights are."""


@dataclass(frozen=True, eq=False)
class Opaque:
    """One of the results of a function that we cannot see into."""

    function: Callable[..., list[Array]]
    output: int
    is_float: tuple[bool, ...]  # of each operand
    inputs: int  # the other operands are weights
    name: str = ""


Primitive = Any
# Only the first operand of these has a say in the value.
ANNOTATIONS = (Via, Either, Given, Wide)
