"""Trace a PyTorch function where it reaches ATen. Every float tensor in it is float64, on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from workbench.errors import WorkbenchError
from workbench.numerics.arrays import Array, type_name
from workbench.numerics.formats import FLOAT32, rounded_to_type
from workbench.references import rules, torch_rules
from workbench.references.memory import Place
from workbench.references.tracer import (
    Call,
    Kind,
    Tracer,
    Untraceable,
    constant_of,
    line_of_reference,
    traced_call,
)
from workbench.references.trees import leaves, mapped

aten = torch.ops.aten
# The core set leaves these whole. Their decompositions are the textbook formulas.
_ALSO_DECOMPOSED = (
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "_native_batch_norm_legit"),
    *("_native_batch_norm_legit_no_training", "_batch_norm_with_update", "_batch_norm_no_update"),
    *("std", "std_mean", "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "native_dropout"),
)
_ALIASES = ("_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_split_with_sizes")
_STORES = ("index_put", "_unsafe_index_put", "scatter", "scatter_add")
_ESCAPES = ("numpy", "tolist", "__array__", "data_ptr", "__dlpack__")

_textbook = partial(sdpa_kernel, SDPBackend.MATH)  # attention as its steps, forward and backward


@cache
def _decompositions() -> dict[Any, Any]:
    also = {op: f for op, f in decomposition_table.items() if _name(op) in _ALSO_DECOMPOSED}
    return dict(core_aten_decompositions()) | also


def _name(op: Any) -> str:
    return getattr(op, "overloadpacket", op).__name__


class TorchTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self._own: set[int] = set()  # the allocations that were made for this call
        self._adopted: dict[int, tuple[Any, Any]] = {}
        self._lines: dict[int, Any] = {}  # of each step that autograd will go back through
        self._traces = False

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def place(self, tensor: Any) -> Place:
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        return Place(
            storage._cdata, size, tensor.storage_offset(), (*tensor.shape,), tensor.stride()
        )

    def array(self, tensor: Any) -> Array:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            return tensor.detach().numpy()

    def tensor(self, array: Array) -> Any:
        with _disable_current_modes():
            return torch.from_numpy(array)

    def wrapped(self, tensor: Any, traces: bool) -> Any:
        return self._keep(tensor)

    def run(self, function: Callable[..., Any], tensors: list[Any], traces: bool) -> Any:
        self._traces = traces
        self._keep(tensors)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with torch.inference_mode(False), _textbook(), _Functions(self), _Operators(self):
                return mapped(self.adopted, traced_call(function, tensors))
        finally:
            torch.set_default_dtype(default)

    def adopted(self, value: Any) -> Any:
        """A copy of a tensor from outside, such as a parameter, which is then a constant."""
        if not self.is_tensor(value):
            return value
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if value.untyped_storage()._cdata in self._own:
                return value
            if id(value) not in self._adopted:
                dtype = torch.float64 if value.is_floating_point() else value.dtype
                copy = value.detach().to("cpu", dtype, copy=True)
                self._adopted[id(value)] = value, copy.requires_grad_(value.requires_grad)
                self._keep(copy)
                node = constant_of(self.array(copy), self.names.get(id(value), ""))
                if value.is_floating_point() and value.element_size() < 4:
                    self.kinds[node] = Kind.FIXED_NARROW
                self.bind(copy, node)
            return self._adopted[id(value)][1]

    def _keep(self, tree: Any) -> Any:
        for tensor in filter(self.is_tensor, leaves(tree)):
            self._own.add(tensor.untyped_storage()._cdata)
            self._alive.append(tensor.untyped_storage())
        return tree

    def dispatch(self, op: Any, args: Any, keywords: dict[str, Any]) -> Any:
        args, keywords = mapped(self.adopted, (args, dict(keywords)))
        name, asked = _name(op), keywords.get("dtype")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise WorkbenchError(
                f"the reference draws random numbers ({name}), so no kernel can match it. Call"
                " .eval() on a module with dropout, or pass the random values as an input."
            )
        if asked and asked.is_floating_point:
            keywords["dtype"] = torch.float64
        keywords |= {"device": torch.device("cpu")} if keywords.get("device") else {}
        with self._at_step():
            if name == "_to_copy" and asked and asked.is_floating_point:
                return self._keep(self._converted(args[0], type_name(asked)))
            if not self._traces:
                return self._keep(op(*args, **keywords))
            return self._keep(self._traced(Call(name, op, args, keywords)))

    @contextmanager
    def _at_step(self) -> Iterator[None]:
        """A step of the backward pass cites the line of the forward step that it undoes."""
        step = torch._C._current_autograd_node()
        line = self._lines.get(step._sequence_nr()) if step else None
        line = line or line_of_reference()
        self._lines.setdefault(torch.autograd._get_sequence_nr() - 1, line)
        with self.at_line(line):
            yield

    def _converted(self, x: Any, dtype: str) -> Any:
        result = torch.empty_like(x, dtype=torch.float64)
        result.copy_(self.tensor(np.array(rounded_to_type(self.array(x), dtype))))
        if self._traces:
            self.cast(x, result, dtype)
        return result

    def _traced(self, call: Call) -> Any:
        name, op, args, keywords = call.name, call.function, call.args, call.keywords
        if op in (aten.view.dtype, aten.view_as_complex.default, aten.view_as_real.default):
            raise Untraceable("it views a tensor as another type")
        if op.is_view or name in _ALIASES or torch.Tag.inplace_view in op.tags:
            return op(*args, **keywords)
        if name.endswith("_") or "out" in keywords:
            return self._in_place(call)
        rule = torch_rules.FUNCTIONS.get(name) or torch_rules.pointwise(name)
        is_ours = rule or name in (*torch_rules.MOVES, *torch_rules.BLIND, *_STORES, "_to_copy")
        is_pointwise = name not in torch_rules.FUNCTIONS and (
            rule or torch.Tag.pointwise in op.tags
        )
        if not is_ours and self.operands(call):
            with _Operators(self):
                result = (_decompositions().get(op) or op.decompose)(*args, **keywords)
            if result is not NotImplemented:
                self.rewrites = True
                return result
        result = op(*args, **keywords)
        if name in torch_rules.BLIND or not self.operands(call):
            self.bind(
                result, constant_of(self.array(result.zero_() if "empty" in name else result))
            )
        elif not any(map(self.is_tensor, leaves(result))):
            for x in self.operands(call) if result is not None else ():
                self.escape(x, "`item`", is_a_branch=not isinstance(result, float))
        elif name in torch_rules.MOVES:
            self.moved(call, result, [args[i] for i in torch_rules.MOVES[name]])
        elif name in _STORES:
            self._stored(call, result)
        elif name == "_to_copy" and result.dtype == args[0].dtype:
            self.bind(result, self.node(args[0]))
        else:
            self.record(call, result, rule, bool(is_pointwise) or name == "_to_copy")
        return result

    def _in_place(self, call: Call) -> Any:
        self.rewrites, keywords = True, dict(call.keywords)
        target = keywords.pop("out", None)
        target = call.args[0] if target is None else target
        namespace = getattr(torch.ops, call.function.namespace)
        if not hasattr(namespace, call.name.removesuffix("_")):
            raise Untraceable(f"`{call.name}` updates its argument in a way that has no rule")
        with _Operators(self), torch.no_grad():
            if call.name == "copy_":
                result = call.args[1].to(target.dtype)
            else:
                result = getattr(namespace, call.name.removesuffix("_"))(*call.args, **keywords)
                result = result.to(target.dtype)
        node = self.node(result)
        if "out" in call.keywords:
            aten.resize_(target, result.shape)
        with torch.no_grad():
            aten.copy_(target, result)
        self.bind(target, node)
        return target

    def _stored(self, call: Call, result: Any) -> None:
        """index_put and scatter, which copy or add elements."""
        is_put, (start, *rest) = "put" in call.name, call.args
        index, values = rest[:2] if is_put else rest[1:3]
        adds = call.name == "scatter_add" or (is_put and any(rest[2:]))
        indices = list(filter(self.is_tensor, leaves(index)))
        if call.keywords or not self.is_tensor(values) or (adds and not start.is_floating_point()):
            self.record(call, result, None)
        elif is_put and not (adds or values.ndim) and _is_a_mask(index):
            mask = index[0][(..., *[None] * (start.ndim - index[0].ndim))]
            self.bind(result, rules.select(*map(self.node, (mask, values, start))))
        elif not adds:
            self.moved(call, result, (start, values))
        elif any(self.kind(self.node(x)) is Kind.VARYING for x in indices):
            self.record(call, result, None)
        else:
            labels = torch.arange(start.numel()).reshape(start.shape)
            places = aten.index(labels, index) if is_put else labels.gather(rest[0], index)
            terms = values.expand(places.shape) if is_put else values[(*map(slice, index.shape),)]
            sums = rules.scattered(self.node(start), self.node(terms), self.array(places))
            self.bind(result, sums)


def _is_a_mask(index: Any) -> bool:
    return len(index) == 1 and index[0].dtype == torch.bool


class _Operators(TorchDispatchMode):
    def __init__(self, tracer: TorchTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._tracer.dispatch(op, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """What never reaches ATen, and checks of types that come before it."""

    def __init__(self, tracer: TorchTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, keywords = mapped(self._tracer.adopted, (args, dict(kwargs or {})))
        name = getattr(f, "__name__", "")
        if name in _ESCAPES and self._tracer._traces:
            self._tracer.escape(args[0], f"`{name}`")
        if name == "rms_norm" and [*args[3:], keywords.get("eps")][0] is None:
            args, keywords = args[:3], keywords | {"eps": FLOAT32.epsilon}  # and not float64's
        with _textbook() if "attention" in name else nullcontext():
            return f(*args, **keywords)
