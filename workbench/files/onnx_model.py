"""An ONNX model as a graph. What does not map onto our layers, onnx.reference evaluates."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from workbench.errors import WorkbenchError, known_names, require
from workbench.files.onnx_layers import MAPPINGS, Call
from workbench.files.paths import check_size, fresh_name, naming, write_file
from workbench.layers.case import Case, case
from workbench.layers.graph import INPUT, MAX_LAYERS, Graph, Node, Outputs, Work, needed
from workbench.tensors.arrays import MAX_ELEMENTS, Array, Shape
from workbench.tensors.formats import FORMATS

_MAX_BYTES = 2**31  # protobuf's own limit
# On constants these only make more constants, and none larger than they were given.
_FOLDED = ("Constant", "Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
# Their other inputs are sizes and thresholds, which stay in float32 in a 16-bit model.
_ONLY_FIRST_IS_DATA = ("Resize", "Upsample")
# onnx.reference runs earlier versions of this in training mode.
_LEAST_OPSET = {"BatchNormalization": 14}


@contextmanager
def _from_onnx(doing: str) -> Iterator[None]:
    """onnx raises many kinds of exception for a bad model."""
    try:
        yield
    except (WorkbenchError, OSError):
        raise
    except Exception as error:
        raise WorkbenchError(f"{doing} ({type(error).__name__}: {str(error)[:300]}).") from error


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in FORMATS


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnnxNode(Node):
    proto: Any
    opsets: Mapping[str, int]
    functions: Sequence[Any]
    settings: Mapping[str, Array]  # constants that are not weights: integers, sizes
    from_ncnn = False

    @property
    def stored_weights(self) -> list[Array]:
        return list(self.weights.values())

    def _by_name(self, operands: Outputs) -> dict[str, Array]:
        return {**self.settings, **self.weights, **dict(zip(self.inputs, operands, strict=True))}

    def work(self, operands: Outputs) -> Work | None:
        if self.layer not in MAPPINGS or self.proto.domain or len(self.outputs) > 1:
            return None
        values = self._by_name(operands)
        given = [values.get(name) for name in self.proto.input]
        if not _is_float(given[0]) or any(x is not None and not x.size for x in given):
            return None
        constant = [name in self.weights for name in self.proto.input]
        with _from_onnx("its attributes do not fit its inputs"):
            return MAPPINGS[self.layer](Call(given, constant, self.params, self.opsets[""]))

    @cached_property
    def _evaluator(self) -> Any:
        def untyped(names: Collection[str]) -> list[Any]:
            return [helper.make_empty_tensor_value_info(name) for name in names]

        inputs = untyped({*self.inputs, *self.weights, *self.settings})
        graph = helper.make_graph([self.proto], "node", inputs, untyped(self.outputs))
        opsets = {**self.opsets, "": max(self.opsets[""], _LEAST_OPSET.get(self.layer, 1))}
        return ReferenceEvaluator(graph, opsets=opsets, functions=list(self.functions))

    def evaluate(
        self, operands: Outputs, store: Callable[[Array], Array], only_weights: bool = False
    ) -> Outputs:
        # A subgraph or a function has float32 constants of its own, and onnx.reference mixes no types.
        has_body = self.proto.domain or any(each.HasField("g") for each in self.proto.attribute)
        wide = np.float32 if has_body else np.float64

        def loaded(name: str, x: Array) -> Array:
            if not _is_float(x):
                return x
            is_data = self.layer not in _ONLY_FIRST_IS_DATA or name == self.proto.input[0]
            is_stored = is_data and (name in self.weights or not only_weights)
            return np.asarray(store(x) if is_stored else x, wide)

        feeds = {name: loaded(name, x) for name, x in self._by_name(operands).items()}
        with _from_onnx("onnx.reference cannot evaluate it"):
            results = self._evaluator.run(None, feeds)
        require(
            all(isinstance(y, np.ndarray | np.generic) for y in results),
            "it makes a sequence or an optional. Only tensors are supported.",
        )
        outputs = [np.asarray(y) for y in results]
        require(
            all(y.dtype.kind not in "OSU" for y in outputs),
            "it makes strings, which are not supported.",
        )
        return [np.asarray(store(y)) if _is_float(y) and not only_weights else y for y in outputs]

    def case(self, operands: Outputs) -> Case:
        if work := self.work(operands):
            return work.cases[0]
        values = self._by_name(operands)
        names = [name for name in (*self.inputs, *self.weights) if _is_float(values[name])]
        names = names or list(self.inputs)

        def reference(*arrays: Array) -> tuple[Array, ...]:
            given = values | {
                name: x.reshape(values[name].shape) for name, x in zip(names, arrays, strict=True)
            }
            node = replace(self, weights={name: given[name] for name in self.weights})
            return tuple(node.evaluate([given[name] for name in self.inputs], lambda x: x))

        return case(
            f"onnx.{self.layer}",
            *(np.atleast_1d(values[name]) for name in names),
            reference=reference,
        )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnnxModel(Graph):
    proto: Any
    types: Mapping[str, Any]  # of the inputs
    suffix = ".onnx"

    def fed(self, name: str, values: Array) -> Array:
        declared = self.types[name].tensor_type
        dims = [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?"
            for dim in declared.shape.dim
        ]
        fits = len(dims) == values.ndim and all(
            isinstance(d, str) or d == n for d, n in zip(dims, values.shape, strict=True)
        )
        require(
            fits or not declared.HasField("shape"),
            f"{self.name}: the input {name!r} has shape {values.shape}, but must be {tuple(dims)}.",
        )
        dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
        with np.errstate(all="ignore"):
            converted = values.astype(
                np.float32 if dtype.itemsize == 2 and dtype.name in FORMATS else dtype
            )
        require(
            dtype.name in FORMATS or np.array_equal(converted, values),
            f"{self.name}: the input {name!r} has values that its type, {dtype.name}, cannot hold.",
        )
        return converted

    def channels_first(self, values: Array) -> Array:
        if values.ndim < 2:
            return values
        return values[0] if len(values) == 1 else values.swapaxes(0, 1)

    def batched(self, shape: Shape) -> Shape:
        return shape if len(shape) > 3 else (*shape, 1, 1, 1)[:4]

    def save(self, path: Path, keep: Collection[str]) -> None:
        with naming(path), _from_onnx("it cannot be written"):
            data = _with_initializers(self.proto).SerializeToString()
        write_file(path, data)


def _with_initializers(model: Any) -> Any:
    """A converter narrows a Constant node even if it feeds a blocked node, but not an initializer."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)  # before which an initializer had to be an input too
    outputs = {output.name for output in copy.graph.output}
    for index, node in reversed(list(enumerate(copy.graph.node))):
        if (
            node.op_type == "Constant"
            and node.attribute[0].name == "value"
            and node.output[0] not in outputs
        ):
            copy.graph.initializer.append(node.attribute[0].t)
            copy.graph.initializer[-1].name = node.output[0]
            del copy.graph.node[index]
    return copy


def read_onnx(path: Path, outputs: Sequence[str] | None) -> OnnxModel:
    with naming(path), _from_onnx("it is not a whole ONNX model"):
        check_size(path, _MAX_BYTES)
        proto = onnx.load(path)
    with _from_onnx(f"{path}: it is not a whole ONNX model"):
        return from_proto(proto, path, outputs)


def from_proto(proto: Any, path: Path, outputs: Sequence[str] | None = None) -> OnnxModel:
    graph = proto.graph
    opsets = {
        "" if each.domain == "ai.onnx" else each.domain: each.version for each in proto.opset_import
    }
    with naming(path), _from_onnx("it is not a whole ONNX model"):
        require(
            graph.output and "" in opsets,
            "it is not a whole ONNX model: it has no outputs or no opset.",
        )
        require(
            len(graph.node) <= MAX_LAYERS,
            f"its {len(graph.node):,} nodes are over the limit of {MAX_LAYERS:,}.",
        )
        constants = {tensor.name: _constant(tensor) for tensor in graph.initializer}
        types = {value.name: value.type for value in graph.input if value.name not in constants}
        for name, declared in types.items():
            helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type or 1)
            require(declared.tensor_type.elem_type, f"the input {name!r} is not a tensor.")
    outputs = outputs or [output.name for output in graph.output]
    taken: set[str] = set()
    for each in sorted(
        graph.node, key=lambda each: not each.name
    ):  # given names first, so that they stay
        each.name = fresh_name(each.name or f"{each.op_type}_{''.join(each.output[:1])}", taken)
    nodes = [
        Node(
            name=fresh_name(name, taken),
            layer=INPUT,
            inputs=(name,),
            outputs=(name,),
            where=str(path),
        )
        for name in types
    ]
    made = set(types)
    for each in graph.node:
        node = _node(each, proto, opsets, constants, str(path))
        with node.located():
            for blob in node.inputs:
                require(blob in made, f"no earlier node makes its input {blob!r}.")
            for blob in node.outputs:
                require(blob not in made and blob not in constants, f"{blob!r} is made twice.")
            if node.layer in _FOLDED and not node.inputs and not set(node.outputs) & set(outputs):
                values = node.evaluate([], lambda x: x)
                constants |= {
                    name: _narrowed(y) for name, y in zip(node.outputs, values, strict=True)
                }
                continue
            with _from_onnx("onnx.reference does not know it"):
                node._evaluator  # noqa: B018
        made.update(node.outputs)
        nodes.append(node)
    with naming(path):
        known_names("output", outputs, made)
    wanted = needed(nodes, [*outputs, *types])
    return OnnxModel(
        name=path.name,
        nodes=wanted,
        inputs=tuple(types),
        outputs=tuple(outputs),
        proto=proto,
        types=types,
    )


def _constant(tensor: Any) -> Array:
    require(
        np.prod(tensor.dims, dtype=float) <= MAX_ELEMENTS,
        f"{tensor.name!r} has shape {tuple(tensor.dims)}: over the limit of {MAX_ELEMENTS:,} elements.",
    )
    values = numpy_helper.to_array(tensor)
    return _narrowed(values) if values.itemsize == 2 else values


def _narrowed(values: Array) -> Array:
    """Floats in float32, if that loses nothing."""
    if not _is_float(values):
        return values
    with np.errstate(all="ignore"):
        single = values.astype(np.float32)
    return single if np.array_equal(single, values, equal_nan=True) else values


def _reads(node: Any) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from outside."""
    yield from filter(None, node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own |= {name for inner in graph.node for name in inner.output}
        yield from (name for inner in graph.node for name in _reads(inner) if name not in own)


def _node(
    proto: Any, model: Any, opsets: Mapping[str, int], constants: Mapping[str, Array], where: str
) -> OnnxNode:
    reads = list(dict.fromkeys(_reads(proto)))
    given = {name: constants[name] for name in reads if name in constants}
    data = proto.input[:1] if proto.op_type in _ONLY_FIRST_IS_DATA else reads
    weights = {name: x for name, x in given.items() if _is_float(x) and name in data}
    with naming(where), _from_onnx(f"the node {proto.name!r} has a bad attribute"):
        params = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
    return OnnxNode(
        name=proto.name,
        layer=proto.op_type,
        inputs=tuple(name for name in reads if name not in constants),
        outputs=tuple(filter(None, proto.output)),
        where=where,
        params=params,
        weights=weights,
        settings={name: x for name, x in given.items() if name not in weights},
        proto=proto,
        opsets=opsets,
        functions=model.functions,
    )
