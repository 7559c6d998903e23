"""The record that declares a layer. Tests, controls, file readers and docs all read it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np

from workbench.errors import WorkbenchError, known_names, one_of, require
from workbench.layers.domain import Domain
from workbench.numerics.arrays import Array, Shape
from workbench.programs.graph import Node
from workbench.tensors.placement import Placement


class Params(Mapping[str, Any]):
    """A read-only mapping whose entries are attributes too."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.__dict__.update(entries)

    def __getitem__(self, name: str) -> Any:
        return self.__dict__[name]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A case is immutable: use case.replace().")

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __repr__(self) -> str:
        return repr(self.__dict__)


@dataclass(frozen=True)
class Param:
    name: str
    id: int | None  # in a .param file
    default: Any = 0
    follows: str | None = None  # an earlier parameter whose value is the default
    kind: Literal["int", "float", "ints", "floats", "text"] = "int"
    choices: tuple[Any, ...] = ()
    least: int | None = None
    in_file: Any = None  # what a .param file means by leaving it out, where that is not the default

    def checked(self, value: Any) -> Any:
        if self.choices:
            return one_of(self.name, value, self.choices)
        if self.kind == "text":
            require(isinstance(value, str), f"{self.name}={value!r} must be a string.")
            return value
        if self.kind in ("ints", "floats"):
            items = value if isinstance(value, list | tuple) or np.ndim(value) else [value]
            return tuple(self._number(item) for item in items)
        return self._number(value)

    def _number(self, value: Any) -> int | float:
        if self.kind.startswith("float"):
            require(isinstance(value, Real), f"{self.name}={value!r} must be a number.")
            return float(value)
        require(
            isinstance(value, Integral) and -(2**31) <= int(value) < 2**31,
            f"{self.name}={value!r} must be a whole number that fits in 32 bits.",
        )
        if self.least is not None and value < self.least:
            raise WorkbenchError(f"{self.name}={value!r} must be {self.least} or more.")
        return int(value)


def flag(name: str, id: int | None, default: int = 0) -> Param:
    return Param(name, id, default, choices=(0, 1))


@dataclass(frozen=True)
class Weight:
    """One of a layer's weight arrays, listed in the order of a .bin file."""

    shape: Shape
    tagged: bool = False  # in a .bin file it starts with a tag that gives its type
    dtype: str = "float32"
    narrowed: bool = True  # it is rounded to the storage format; quantisation scales are not
    domain: Domain = field(default_factory=Domain)
    # What floats given for an integer weight mean, with the layer's other weights.
    from_floats: Callable[[Array, Mapping[str, Array]], Array] | None = None


@dataclass(frozen=True)
class Sample:
    """The arguments of one call of `case`."""

    inputs: tuple[Shape, ...]
    keywords: dict[str, Any]


def sample(*inputs: Shape, **keywords: Any) -> Sample:
    return Sample(inputs, keywords)


Shapes = Sequence[Shape]


@dataclass(frozen=True, kw_only=True)
class Layer:
    name: str
    params: tuple[Param, ...] = ()
    # The output shapes. It raises WorkbenchError for inputs and parameters that do not fit.
    shapes: Callable[[Params, Shapes], Shapes]
    # Takes the parameters, then each input, then each weight by name.
    reference: Callable[..., Node | Sequence[Node]]
    samples: Iterable[Sample]
    # The number of inputs, or None for any number from one up.
    arity: Callable[[Params], int | None] = lambda p: 1
    # Parameters that follow from the input shapes, such as weight_data_size.
    derive: Callable[[Params, Shapes], dict[str, Any]] = lambda p, shapes: {}
    weights: Callable[[Params], dict[str, Weight]] = lambda p: {}
    # The element types that inputs may have, the default first; and the outputs' type, given that.
    dtypes: Callable[[Params], Sequence[str]] = lambda p: ("float32",)
    output_dtype: Callable[[Params, str], str] = lambda p, dtype: dtype
    domain: Callable[[Params, int], Domain] = lambda p, index: Domain()
    # For precision="int8": from the inputs and weights, the keywords of the case's int8 form.
    quantize: Callable[[Params, Sequence[Array], Mapping[str, Array]], dict[str, Any]] | None = None
    # For layers whose parameters, not the options, decide a pack or a format.
    place: Callable[[Params, Placement], Placement] = lambda p, placement: placement
    # Parameters that a .param line gives only through its number of output blobs.
    from_blobs: Callable[[int], dict[str, Any]] = lambda outputs: {}
    in_place: bool = False  # kernels get one buffer as both the first input and the output
    strided: bool = False  # inputs may have `strides`
    typed: bool = False  # the reference also takes `dtype`, as integers wrap at their own width
    in_ncnn: bool = True
    is_users: bool = False  # its parameters, weights and shapes are whatever the user gives

    def outputs(self, p: Params, leaves: Mapping[Any, Node], dtype: str) -> tuple[Node, ...]:
        """The reference, recorded on inputs (by index) and weights (by name)."""
        inputs = [x for key, x in leaves.items() if isinstance(key, int)]
        weights = {key: x for key, x in leaves.items() if isinstance(key, str)}
        result = self.reference(p, *inputs, **weights, **({"dtype": dtype} if self.typed else {}))
        return (result,) if isinstance(result, Node) else tuple(result)

    def resolve(self, given: Mapping[str, Any]) -> Params:
        """Every parameter, checked, with defaults filled in."""
        return resolved_params(self.params, given)


def resolved_params(params: Sequence[Param], given: Mapping[str, Any]) -> Params:
    known_names("parameter", given, (param.name for param in params))
    values: dict[str, Any] = {}
    for param in params:
        default = values[param.follows] if param.follows else param.default
        values[param.name] = param.checked(given.get(param.name, default))
    return Params(values)


def same_shape(p: Params, shapes: Shapes) -> Shapes:
    check_rank(shapes[0], 1, 2, 3, 4)
    return [shapes[0]]


def check_rank(shape: Shape, *ranks: int) -> None:
    forms = {1: "(w,)", 2: "(h, w)", 3: "(c, h, w)", 4: "(c, d, h, w)"}
    require(
        len(shape) in ranks,
        f"the input has shape {shape}, but must be {' or '.join(forms[r] for r in ranks)},"
        " with no batch axis.",
    )


def checked_axis(axis: int, shape: Shape) -> int:
    rank = len(shape)
    require(-rank <= axis < rank, f"axis={axis} must be from {-rank} to {rank - 1} for {shape}.")
    return axis % rank


def per_channel(values: Any, like: Node | Array) -> Any:
    """A vector shaped to broadcast along the outermost axis of `like`."""
    return values.reshape(-1, *[1] * (len(like.shape) - 1))
