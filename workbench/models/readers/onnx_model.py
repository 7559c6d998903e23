"""An ONNX model as a graph."""

import json
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from workbench.errors import known_names, require
from workbench.files.paths import MAX_LAYERS, check_size, fresh_name, naming, write_file
from workbench.models.graph import INPUT, Graph, Node, needed
from workbench.models.readers.failures import from_library
from workbench.models.readers.onnx_file import load_external_data, sort_nodes
from workbench.models.readers.onnx_node import read_node
from workbench.numerics.arrays import MAX_ELEMENTS, Array, Shape, is_float
from workbench.numerics.formats import FORMATS

_MAX_BYTES = 2**31  # protobuf's own limit
# On constants these only make more constants, and none larger than they were given.
_FOLDED = ("Constant", "Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnnxModel(Graph):
    proto: Any
    types: Mapping[str, Any]  # of the inputs
    suffix = ".onnx"
    converters_clamp = True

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

    @cached_property
    def fingerprint(self) -> str:
        code = zlib.crc32(repr(_wiring(self.proto.graph.node)).encode())
        for tensor in self.proto.graph.initializer:
            code = zlib.crc32(tensor.raw_data or tensor.SerializeToString(), code)
        return f"{code:08x}"

    @cached_property
    def _convolves_sequences(self) -> bool:
        convolutions = (node for node in self.nodes if node.layer.startswith("Conv"))
        return any(w.ndim == 3 for node in convolutions for w in node.weights.values())

    def channels_first(self, values: Array) -> Array:
        if values.ndim < 2:
            return values
        if values.ndim == 3 and not self._convolves_sequences:  # (batch, tokens, features)
            return np.moveaxis(values, -1, 0)
        return values[0] if len(values) == 1 else values.swapaxes(0, 1)

    def batched(self, shape: Shape) -> Shape:
        return shape if len(shape) > 3 else (*shape, 1, 1, 1)[:4]

    def text(self, keep: Collection[str]) -> str:
        return json.dumps(sorted(keep))

    def weight_bytes(self) -> bytes:
        return _with_initializers(self.proto).SerializeToString()

    def destinations(self, path: Path) -> dict[Path, Callable[[Path], object]]:
        def is_this_network(old: Path) -> bool:
            try:
                nodes = onnx.load(old, "protobuf", load_external_data=False).graph.node
            except DecodeError:
                return False
            return _wiring(nodes) == _wiring(_with_initializers(self.proto).graph.node)

        return {path: is_this_network}

    def save(self, path: Path, keep: Collection[str]) -> None:
        with naming(path), from_library("it cannot be written"):
            data = _with_initializers(self.proto).SerializeToString()
        write_file(path, data)


def _wiring(nodes: Any) -> list[tuple[str, ...]]:
    return [(node.op_type, node.name, *node.input, *node.output) for node in nodes]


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
    with naming(path), from_library("it is not a whole ONNX model"):
        check_size(path, _MAX_BYTES)
        proto = onnx.load(path, "protobuf", load_external_data=False)
        beside = load_external_data(proto, path)
    with from_library(f"{path}: it is not a whole ONNX model"):
        return replace(from_proto(proto, path, outputs), files=(path.resolve(), *beside))


def from_proto(proto: Any, path: Path, outputs: Sequence[str] | None = None) -> OnnxModel:
    graph = proto.graph
    opsets = {
        "" if each.domain == "ai.onnx" else each.domain: each.version for each in proto.opset_import
    }
    with naming(path), from_library("it is not a whole ONNX model"):
        require(
            graph.output and "" in opsets,
            "it is not a whole ONNX model: it has no outputs or no opset.",
        )
        require(
            len(graph.node) <= MAX_LAYERS,
            f"its {len(graph.node):,} nodes are over the limit of {MAX_LAYERS:,}.",
        )
        for each in (graph, *proto.functions):
            sort_nodes(each)
        constants = {tensor.name: _constant(tensor) for tensor in graph.initializer}
        types = {value.name: value.type for value in graph.input if value.name not in constants}
        for name, declared in types.items():
            require(declared.tensor_type.elem_type, f"the input {name!r} is not a tensor.")
            helper.tensor_dtype_to_np_dtype(
                declared.tensor_type.elem_type
            )  # refuses an unknown type
    outputs = outputs or [output.name for output in graph.output]
    taken: set[str] = set()
    # Given names come first, so that they stay.
    for each in sorted(graph.node, key=lambda each: not each.name):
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
        node = read_node(each, proto, opsets, constants, str(path))
        with node.located():
            for blob in node.inputs:
                require(blob in made, f"no node makes its input {blob!r}.")
            for blob in node.outputs:
                require(blob not in made and blob not in constants, f"{blob!r} is made twice.")
            if node.layer in _FOLDED and not node.inputs and not set(node.outputs) & set(outputs):
                values = node.evaluate([], lambda x: x)
                constants |= {
                    name: _narrowed(y) for name, y in zip(node.outputs, values, strict=True)
                }
                continue
            with from_library("onnx.reference does not know it"):
                node.evaluator  # noqa: B018
        made.update(node.outputs)
        nodes.append(node)
    with naming(path):
        known_names("output", outputs, made)
    wanted = needed(nodes, [*outputs, *types])
    return OnnxModel(
        name=path.name,
        files=(path.resolve(),),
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
    if not is_float(values) or values.itemsize == 1:
        return values
    with np.errstate(all="ignore"):
        single = values.astype(np.float32)
    return single if np.array_equal(single, values, equal_nan=True) else values
