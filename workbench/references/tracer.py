"""What tracing numpy and tracing PyTorch share. The function really runs, and nodes follow its arrays."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, is_float
from workbench.numerics.formats import FLOAT32
from workbench.programs.graph import ORIGIN, Node, apply, coefficient
from workbench.programs.primitives import Constant, Input, Opaque
from workbench.references import rules
from workbench.references.memory import Allocation, Place, compact, gathered, numbered, reshaped
from workbench.references.trees import leaves, mapped

_LIBRARIES = ("workbench", "numpy", "torch", "contextlib")

_CASTS = ("astype", "_to_copy")


class Untraceable(Exception):
    """A value left the arrays that we follow."""


class Kind(IntEnum):
    """What a node is made from. It has the highest kind of its operands."""

    CONSTANT = 0
    FIXED = 1  # integer or float32 data, which a kernel works on in float32 at any precision
    FIXED_NARROW = 2
    VARYING = 3


@dataclass(frozen=True)
class Call:
    name: str
    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class Tracer:
    rewrites = False  # some operation has run as other ones, to be traced

    def __init__(self) -> None:
        self.guards: dict[Node, Array] = {}  # what each was when Python took a branch on it
        self.unknown: dict[str, None] = {}  # operations that have no rule
        self.lost = ""  # kept too, since the function may catch what we raise
        self.names: dict[int, str] = {}  # of a module's parameters, by id
        self.kinds: dict[Node, Kind] = {}
        self.casts: dict[int, tuple[str, Node, Node]] = {}  # by allocation: type, from and to
        self._memory: dict[int, Allocation] = {}
        self._alive: list[Any] = []  # so that no address is used again
        self._wide: dict[Node, Node] = {}

    def is_tensor(self, value: Any) -> bool:
        raise NotImplementedError

    def place(self, tensor: Any) -> Place:
        raise NotImplementedError

    def array(self, tensor: Any) -> Array:
        raise NotImplementedError

    def tensor(self, array: Array) -> Any:
        raise NotImplementedError

    def run(self, function: Callable[..., Any], tensors: list[Any], traces: bool) -> Any:
        """Call it in float64, on the CPU."""
        raise NotImplementedError

    def unwrapped(self, value: Any) -> Any:
        """The tensor behind what the reference holds."""
        return value

    def wrapped(self, tensor: Any, traces: bool) -> Any:
        """A new tensor, as the reference is to hold it."""
        raise NotImplementedError

    def node(self, value: Any) -> Node:
        if self.is_tensor(value) and (place := self.place(value)).allocation in self._memory:
            return self._memory[place.allocation].read(place)
        return constant_of(self.array(value) if self.is_tensor(value) else value)

    def bind(self, tensor: Any, node: Node) -> None:
        place = self.place(tensor)
        if self.array(tensor).dtype.kind == "c":
            raise Untraceable("it works with complex numbers")
        if place.allocation not in self._memory:
            self._memory[place.allocation] = Allocation(place.size)
            self._alive.append(tensor)
        if node.size == np.prod(place.shape):
            node = reshaped(node, place.shape)
        if np.prod(place.shape):
            self._memory[place.allocation].write(place, node)

    def kind(self, node: Node) -> Kind:
        if node not in self.kinds:
            assert not isinstance(node.op, Input)
            self.kinds[node] = max(map(self.kind, node.operands), default=Kind.CONSTANT)
        return self.kinds[node]

    def finished(self, tensor: Any) -> Node:
        """Float work on constants, such as the angles of a rope, is not done in 16 bits."""
        node = source = self.node(tensor)
        while source.only_moves:
            source = source.operands[0]
        is_float_work = source.operands and is_float(self.array(tensor))
        if not is_float_work or self.kind(node) > Kind.FIXED:
            return node
        return self._wide.setdefault(node, node.wide())

    def escape(self, tensor: Any, how: str, is_a_branch: bool = False) -> None:
        """Python is about to see these values."""
        node = self.node(tensor)
        if self.kind(node) < Kind.VARYING:
            return
        if is_a_branch:
            self.guards[node] = self.array(tensor).astype(np.float64)
            return
        with self.at_line():
            self.lost = f"{how} at {coefficient(0).where} takes values out of the arrays"
        raise Untraceable(self.lost)

    @contextmanager
    def at_line(self, origin: tuple[CodeType, int] | None = None) -> Iterator[None]:
        """Nodes made in here cite the reference's line."""
        token = ORIGIN.set(origin or line_of_reference())
        try:
            yield
        finally:
            ORIGIN.reset(token)

    def operands(self, call: Call) -> list[Any]:
        return [x for x in leaves((call.args, call.keywords)) if self.is_tensor(x)]

    def record(self, call: Call, result: Any, rule: Any, is_pointwise: bool = False) -> None:
        """`rule` takes the call's arguments with nodes for tensors. What it leaves out is opaque."""
        results = [y for y in leaves(result) if self.is_tensor(y)]
        kind = max((self.kind(self.node(x)) for x in self.operands(call)), default=Kind.CONSTANT)
        is_integer = not any(is_float(self.array(y)) for y in results)
        is_product = call.name in rules.PRODUCTS
        if kind is Kind.CONSTANT and not is_product and all(map(self._is_exact, results)):
            for y in results:
                self.bind(y, constant_of(self.array(y)))
            return

        def node_of(x: Any) -> Any:
            if not self.is_tensor(x):
                return x
            node = self.finished(x) if kind > Kind.FIXED else self.node(x)
            return compact(node) if is_pointwise else node

        args, keywords = mapped(node_of, (call.args, call.keywords))
        made: Any = None
        if rule and is_integer and is_product:
            made = rules.exactly(rule(*args, **keywords))
        elif rule and not is_integer:
            made = rule(*args, **keywords)
        nodes = [*leaves(made), *[None] * len(results)]
        operands = [node_of(x) for x in self.operands(call)]
        for i, (y, node) in enumerate(zip(results, nodes, strict=False)):
            self.bind(y, node or self._by_calling(call, operands, results, i, is_pointwise))

    def moved(self, call: Call, result: Any, data: Any) -> None:
        """For an operation that only copies elements of `data`: it runs again on their labels."""
        sources = [x for x in leaves(data) if self.is_tensor(x)]
        others = [x for x in self.operands(call) if not any(x is each for each in sources)]
        if any(self.kind(self.node(x)) is Kind.VARYING for x in others):
            return self.record(call, result, None)
        nodes = [self.node(x) for x in sources]
        labels = {
            id(x): self.tensor(np.asarray(label + 1.0))
            for x, label in zip(sources, numbered(nodes), strict=True)
        }
        args, keywords = mapped(lambda x: labels.get(id(x), x), (call.args, call.keywords))
        keywords = {name: value for name, value in keywords.items() if name != "dtype"}
        for y, where in zip(leaves(result), leaves(call.function(*args, **keywords)), strict=True):
            self.bind(y, gathered([coefficient(0), *nodes], self.array(where)))

    def cast(self, source: Any, result: Any, dtype: str) -> None:
        """To a float type. `result` is float64, and has been rounded if that type is narrow."""
        before = self.node(source)
        is_constant = self.kind(before) is Kind.CONSTANT and not before.operands
        after = constant_of(self.array(result)) if is_constant else rules.cast(before, dtype)
        self.bind(result, after)
        self.casts[self.place(result).allocation] = dtype, before, self.node(result)

    def _is_exact(self, tensor: Any) -> bool:
        """Any kernel gets just these values."""
        if not is_float(values := self.array(tensor)):
            return True
        changed = in_range(values[FLOAT32.round(values) != values])
        return bool((FLOAT32.round(changed) == changed).all())

    def _by_calling(
        self, call: Call, operands: list[Node], results: list[Any], i: int, is_pointwise: bool
    ) -> Node:
        dtypes = [self.array(x).dtype for x in self.operands(call)]
        examples = [self.array(y) for y in results]
        fresh = type(self)()  # so that the program does not keep what we traced

        def function(*arrays: Array) -> list[Array]:
            given = (fresh.tensor(_as_type(x, t)) for x, t in zip(arrays, dtypes, strict=True))
            args, keywords = mapped(lambda x: next(given) if x is _SLOT else x, template)
            found = leaves(target(*args, **keywords))
            return [fresh.array(y) for y in found if fresh.is_tensor(y)]

        def whole(*arrays: Array) -> list[Array]:
            return or_open(function, arrays, shapes)

        target, shapes = call.function, [y.shape for y in examples]
        template = mapped(lambda x: _SLOT if self.is_tensor(x) else x, (call.args, call.keywords))
        if call.name in _CASTS and dtypes[0].kind == "f" and examples[i].dtype.kind in "iu":
            return apply("trunc", partial(_truncated, np.iinfo(examples[i].dtype)), *operands)
        if is_pointwise:
            traits = rules.traits_of(call.name, is_float(examples[i]))
            return apply(call.name, lambda *xs: function(*xs)[i], *operands, **traits)
        floats = tuple(dtype.kind == "f" for dtype in dtypes)
        node = Node(Opaque(whole, i, floats, len(operands), call.name), operands, shapes[i])
        return node


_SLOT = object()


def or_open(
    function: Callable[..., list[Array]], arrays: Any, shapes: Sequence[Any]
) -> list[Array]:
    """On changed data it may refuse, or give other shapes. Then nothing is known of its results."""
    try:
        results = function(*arrays)
    except Exception:
        results = []
    if [y.shape for y in results] == list(shapes):
        return results
    return [np.full(shape, np.nan) for shape in shapes]


def _truncated(info: Any, x: Array) -> Array:
    """A float that does not fit an integer type has no right result."""
    return np.where((x > info.min - 1) & (x < info.max + 1), np.trunc(x), np.nan)


def _as_type(values: Array, dtype: np.dtype[Any]) -> Array:
    whole = np.rint(np.nan_to_num(values)) if dtype.kind in "iu" else values
    return np.array(whole, dtype)


def in_range(values: Array) -> Array:
    """The reference runs in float64, so its `finfo(x.dtype).min` stands for a narrower type's."""
    clipped = np.asarray(np.clip(values, -FLOAT32.largest, FLOAT32.largest))
    np.copyto(clipped, values, where=np.isinf(values))
    return clipped


def constant_of(values: Any, name: str = "") -> Node:
    array = in_range(np.asarray(values, np.float64))
    if array.size > 1 and (array == array.flat[0]).all():
        op = Constant(np.broadcast_to(array.flat[0], array.shape), name)
    else:
        op = Constant(array, name)
    return Node(op, (), array.shape)


def line_of_reference() -> tuple[CodeType, int]:
    """The innermost frame that is not a library's; for a library's own function, its outermost."""
    frame: Any = sys._getframe(1)
    found = frame
    while frame and frame.f_code is not traced_call.__code__:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _LIBRARIES:
            return frame.f_code, frame.f_lasti
        if package != "workbench" and not frame.f_code.co_name.startswith("_"):
            found = frame
        frame = frame.f_back
    return found.f_code, found.f_lasti


def traced_call(function: Callable[..., Any], tensors: list[Any]) -> Any:
    """Marks where the reference's frames end."""
    return function(tensors)
