"""Trace a numpy function, by giving it arrays that tell us what is done with them."""

import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from workbench.numerics.arrays import Array, is_float
from workbench.numerics.formats import is_float_type, rounded_to_type
from workbench.references import numpy_rules, rules
from workbench.references.memory import Place
from workbench.references.tracer import Call, Tracer, Untraceable, constant_of, traced_call
from workbench.references.trees import leaves, mapped

# They take no array that could tell us of the call, so they are replaced while a function is traced.
_MAKERS = ("zeros", "ones", "empty", "full", "arange", "linspace")
_CONVERTERS = ("array", "asarray", "asanyarray", "ascontiguousarray")
_replacing = threading.RLock()


class Traced(NDArrayOperatorsMixin):
    def __init__(self, array: Array, tracer: "NumpyTracer") -> None:
        self._array, self._tracer = array, tracer

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        return self._tracer.ufunc(ufunc, method, args, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return self._tracer.call(function.__name__, function, args, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("flat", "data", "ctypes", "tobytes", "tolist", "view", "fill", "sort", "put"):
            self._tracer.escape(self._array, f"`{name}`")
        if not callable(getattr(self._array, name)):
            value = getattr(self._array, name)
            return Traced(value, self._tracer) if isinstance(value, np.ndarray) else value

        def method(array: Array, *args: Any, **keywords: Any) -> Any:
            return getattr(array, name)(*args, **keywords)

        return lambda *args, **keywords: self._tracer.call(name, method, (self, *args), keywords)

    def astype(self, dtype: Any, *_: Any, **keywords: Any) -> Any:
        return self._tracer.converted(self, dtype)

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self, *index: Any) -> Any:
        return self._seen("`item`", not is_float(self._array)).item(*index)

    def __getitem__(self, index: Any) -> Any:
        return self._tracer.call("getitem", operator.getitem, (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self._tracer.assign(self, index, value)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._seen("`if`", True))

    def __index__(self) -> int:
        index = operator.index(self._array)
        self._seen("an index", True)
        return index

    def __int__(self) -> int:
        return int(self._seen("`int`", True))

    def __float__(self) -> float:
        return float(self._seen("`float`", False))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.array(self._seen("a conversion", False), dtype)

    def __repr__(self) -> str:
        return repr(self._array)

    def __format__(self, specification: str) -> str:
        return format(self._array, specification)

    def _seen(self, how: str, is_a_branch: bool) -> Array:
        self._tracer.escape(self._array, how, is_a_branch)
        return self._array


def _plain(tree: Any) -> Any:
    return mapped(lambda x: x._array if isinstance(x, Traced) else x, tree)


def _owner(array: Any) -> Array:
    """A view that is made by stride tricks has something else than an array between it and its owner."""
    owner = array
    while (array := getattr(array, "base", None)) is not None:
        owner = array if isinstance(array, np.ndarray) else owner
    return owner


class NumpyTracer(Tracer):
    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def place(self, tensor: Any) -> Place:
        tensor = np.asarray(tensor)
        owner, size = _owner(tensor), tensor.itemsize
        offset = tensor.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
        strides = tuple(step // size for step in tensor.strides)
        return Place(id(owner), owner.size, offset // size, tensor.shape, strides)

    def array(self, tensor: Any) -> Array:
        return np.asarray(_plain(tensor))

    def tensor(self, array: Array) -> Any:
        return array

    def unwrapped(self, value: Any) -> Any:
        return _plain(value)

    def wrapped(self, tensor: Any, traces: bool) -> Any:
        return Traced(tensor, self) if traces else tensor

    def run(self, function: Callable[..., Any], tensors: list[Any], traces: bool) -> Any:
        with np.errstate(all="ignore"):
            if not traces:
                return function(tensors)
            with self._makers_replaced():
                return _plain(traced_call(function, [Traced(x, self) for x in tensors]))

    def ufunc(self, ufunc: Any, method: str, args: Any, keywords: dict[str, Any]) -> Any:
        name = ufunc.__name__
        if method == "at" or "where" in keywords:
            raise Untraceable(f"`{name}` updates some elements in a way that has no rule")
        if method == "outer":
            return ufunc(args[0][(..., *[None] * np.ndim(args[1]))], args[1], **keywords)
        if method == "__call__":
            return self.call(name, ufunc, args, keywords, is_pointwise=ufunc.signature is None)
        known = {("reduce", key): how for key, how in numpy_rules.REDUCTIONS.items()}
        name = (known | {("accumulate", "add"): "cumsum"}).get((method, name), f"{name}.{method}")
        return self.call(
            name,
            getattr(ufunc, method),
            args,
            {"axis": 0} | keywords if len(args) < 2 else keywords,
        )

    def call(
        self, name: str, function: Any, args: Any, keywords: Any, is_pointwise: bool = False
    ) -> Any:
        if name == "copyto" and not keywords:
            return self.assign(args[0], ..., args[1])
        if name in ("copyto", "put", "place", "putmask", "put_along_axis", "fill_diagonal"):
            raise Untraceable(f"`{name}` updates some elements in a way that has no rule")
        if name == "astype":
            return self.converted(*args)
        keywords = dict(keywords)
        if is_float_type(keywords.get("dtype")):
            keywords["dtype"] = np.float64
        if out := [x for x in leaves(keywords.pop("out", None)) if x is not None]:
            self.assign(out[0], ..., self.call(name, function, args, keywords, is_pointwise))
            return out[0]
        if name in numpy_rules.MOVES and isinstance(args[0], tuple | list):
            args = (
                mapped(lambda x: x if isinstance(x, Traced) else np.array(x), args[0]),
                *args[1:],
            )
        elif is_pointwise:
            args = tuple(np.array(x) if isinstance(x, tuple | list) else x for x in args)
        call = Call(name, function, *_plain((tuple(args), keywords)))
        result = mapped(_as_array, function(*call.args, **call.keywords))
        operands, results = self.operands(call), list(filter(self.is_tensor, leaves(result)))
        owners = {id(_owner(x)) for x in operands}
        with self.at_line():
            if name in numpy_rules.BLIND:
                for y in results:
                    y[...] = name == "ones_like"
                    self.bind(y, constant_of(y))
            elif not results:
                for x in operands:
                    self.escape(x, f"`{name}`")
            elif all(id(_owner(y)) in owners for y in results):
                pass  # views
            elif name in numpy_rules.MOVES:
                self.moved(call, result, call.args[0])
            elif is_pointwise:
                self.record(call, result, not call.keywords and rules.pointwise(name), True)
            elif name in numpy_rules.POINTWISE and (name, len(args)) != ("where", 1):
                self.record(call, result, numpy_rules.POINTWISE[name], True)
            else:
                self.record(call, result, numpy_rules.FUNCTIONS.get(name))
        return mapped(lambda y: Traced(y, self) if self.is_tensor(y) else y, result)

    def converted(self, x: Any, dtype: Any, **_: Any) -> Any:
        name = np.dtype(dtype).name
        if not is_float_type(dtype):
            return self.call("trunc", lambda v: v.astype(name), (x,), {}, is_pointwise=True)
        result = np.array(rounded_to_type(self.array(x), name))
        with self.at_line():
            self.cast(_plain(x), result, name)
        return Traced(result, self)

    def assign(self, target: Any, index: Any, value: Any) -> None:
        array, index = _plain(target), _plain(index)
        if not isinstance(target, Traced):
            self.escape(_plain(value), "a store into an array that was made elsewhere")
            array[index] = _plain(value)
            return
        if isinstance(value, Traced) and not is_float(array):
            value = value.astype(array.dtype)
        value = _plain(value) if isinstance(value, Traced) else np.array(value, array.dtype)
        part = array[index] if not any(map(self.is_tensor, leaves(index))) else None
        with self.at_line():
            if isinstance(part, np.ndarray) and part.base is not None:  # a view
                node = self.node(value)
                part[...] = value
                return self.bind(part, node)
        if isinstance(index, np.ndarray) and index.dtype == bool and not value.ndim:
            mask = Traced(index.reshape(index.shape + (1,) * (array.ndim - index.ndim)), self)
            return self.assign(target, ..., np.where(mask, Traced(value, self), target))

        def stored(old: Array, new: Array, where: Any) -> Array:
            changed = old.copy()
            changed[where] = new
            return changed

        call, result = (
            Call("setitem", stored, (array, value, index), {}),
            stored(array, value, index),
        )
        with self.at_line():
            self.moved(call, result, (array, value))
        self.assign(target, ..., Traced(result, self))

    @contextmanager
    def _makers_replaced(self) -> Iterator[None]:
        """Only for the reference's own lines, in this thread."""
        thread = threading.get_ident()

        def replacement(name: str, original: Any, *args: Any, **keywords: Any) -> Any:
            package = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
            if threading.get_ident() != thread or package in ("numpy", "workbench", "scipy"):
                return original(*args, **keywords)
            if name in _CONVERTERS:
                return self._from_values(original, *args, **keywords)
            made = original(*args, **keywords)
            if not isinstance(made, np.ndarray) or made.dtype.kind not in "biuf":
                return made
            made = np.zeros_like(made) if name == "empty" else made
            made = made.astype(np.float64) if is_float(made) else made
            self.bind(made, constant_of(made))
            return Traced(made, self)

        with _replacing:
            originals = {name: getattr(np, name) for name in (*_MAKERS, *_CONVERTERS)}
            vars(np).update({name: partial(replacement, name, f) for name, f in originals.items()})
            try:
                yield
            finally:
                vars(np).update(originals)

    def _from_values(self, original: Any, values: Any, dtype: Any = None, **keywords: Any) -> Any:
        if not any(isinstance(x, Traced) for x in leaves(values)):
            return original(values, dtype, **keywords)
        if not isinstance(values, Traced):
            values = np.stack([self._from_values(original, each) for each in values])
        if dtype is not None and np.dtype(dtype) != values.dtype:
            return values.astype(dtype)
        is_kept = original(values._array, **keywords) is values._array
        return values if is_kept else values.copy()


def _as_array(value: Any) -> Any:
    return np.array(value) if isinstance(value, np.generic) else value
