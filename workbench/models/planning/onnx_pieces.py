"""A large ONNX model on onnxruntime, in pieces that each exist in fp32 and with rounding put in.

It rounds where emulation does, but computes in float32 and many times faster. A change of plan
builds nothing again, and a run resumes at the first piece that differs from the last run's.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, defs, helper, numpy_helper, version_converter

from workbench.errors import Unsupported
from workbench.models.graph import INPUT
from workbench.models.load import Sample
from workbench.models.planning.subject import Units
from workbench.models.quantization import Quantization, Quantizer
from workbench.models.steps import Blobs, masked, storage
from workbench.numerics.arrays import Array
from workbench.numerics.precision import Precision
from workbench.options import Options

_TYPES = {"float16": TensorProto.FLOAT16, "bfloat16": TensorProto.BFLOAT16}
_BFLOAT16_OPSET = 13
_STANDARD = ("", "ai.onnx")  # domains
_QUANTIZED = "the quantised input"
_FED = 1024  # elements. A larger weight is fed as an input, so that no session copies it.
# Their outputs are among their inputs' values, so they are rounded if those are.
_MOVES = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Concat", "Slice")


@dataclass
class _Session:
    session: Any
    weights: Blobs
    inputs: list[str]
    outputs: list[str]

    def run(self, blobs: Blobs) -> Blobs:
        feeds = {**self.weights, **{name: blobs[name] for name in self.inputs}}
        return dict(zip(self.outputs, self.session.run(self.outputs, feeds), strict=True))


@dataclass
class _Piece:
    nodes: list[Any]
    needed: set[str]  # the blobs that are live after it
    sessions: dict[bool, _Session] = field(default_factory=dict)  # by whether it is kept


class Pieces:
    device = f"onnxruntime {onnxruntime.__version__}, in float32 with rounding put in"

    def __init__(
        self,
        model: Any,
        unclamped: Any,
        fed: list[Sample],
        options: Options,
        quantization: Quantization | None,
    ) -> None:
        """Raises Unsupported for what emulation must do."""
        self.model, self.fed, self.format = model, fed, storage(options)
        self.quantizer = quantization and Quantizer(quantization)
        self.nodes = [node for node in model.nodes if node.layer != INPUT]
        if options.declared != Precision(storage=self.format.name) or model.proto.functions:
            raise Unsupported("only storage is rounded here")
        if any(masked(node, options) != options for node in self.nodes):
            raise Unsupported("the file has its own precisions")
        self.types = {name: x.dtype for name, x in fed[0].items()}
        exact = [node for node in unclamped.nodes if node.layer != INPUT]
        whole = self._session(exact, [y for node in exact for y in node.outputs], is_kept=True)
        try:
            blobs = {**fed[0], **whole.run(fed[0])}
            whole.outputs = [y for y in model.outputs if y not in model.inputs]
            every = [blobs, *({**sample, **whole.run(sample)} for sample in fed[1:])]
        except Exception as error:
            raise Unsupported(str(error)) from error
        self.exact = [{y: each[y] for y in model.outputs} for each in every]
        self.types = {name: x.dtype for name, x in blobs.items()}
        if any(dtype.kind == "f" and dtype != np.float32 for dtype in self.types.values()):
            raise Unsupported("the file has its own precisions")
        self.work = {
            node.name: _multiply_adds(node, blobs)
            for node in self.nodes
            if any(self.types[x] == np.float32 for x in (*node.inputs, *node.outputs))
        }
        self.cut({})

    def cut(self, units: Units) -> None:
        owners = {layer: unit for unit, layers in units.items() for layer in layers}
        keys, owner, products = {}, None, 0
        for node in self.nodes:  # a layer on integers goes with the one before it
            owner = owners.get(node.name) if node.name in self.work else owner
            products += bool(node.matrices)
            keys[node.name] = (owner, products)
        needed, self.pieces = set(self.model.outputs), list[_Piece]()
        for nodes in [list(g) for _, g in groupby(self.nodes, lambda x: keys[x.name])][::-1]:
            self.pieces.insert(0, _Piece(nodes, set(needed)))
            needed.update(x for node in nodes for x in node.inputs)
        self._last: list[bool] = []
        self._states = [self.fed]  # before each piece of the last run

    def outputs(self, keep: Collection[str]) -> list[Blobs]:
        kept = [any(node.name in keep for node in piece.nodes) for piece in self.pieces]
        pairs = zip(kept, self._last, strict=False)
        start = next((i for i, (a, b) in enumerate(pairs) if a != b), len(self._last))
        del self._states[start + 1 :], self._last[start:]
        for piece, is_kept in zip(self.pieces[start:], kept[start:], strict=True):
            self._states.append([self._through(piece, is_kept, x) for x in self._states[-1]])
            self._last.append(is_kept)
        return self._states[-1]

    def _through(self, piece: _Piece, is_kept: bool, blobs: Blobs) -> Blobs:
        first = piece.nodes[0]
        if is_kept not in piece.sessions:
            made = [y for node in piece.nodes for y in node.outputs if y in piece.needed]
            piece.sessions[is_kept] = self._session(piece.nodes, made, is_kept)
        if self.quantizer and first.matrices and not is_kept:
            x = self.quantizer(first, [blobs[first.inputs[0]]])[1][0]
            blobs = {**blobs, _QUANTIZED: np.ascontiguousarray(x, np.float32)}
        blobs = {**blobs, **piece.sessions[is_kept].run(blobs)}
        return {name: x for name, x in blobs.items() if name in piece.needed}

    def _session(self, nodes: Sequence[Any], outputs: list[str], is_kept: bool) -> _Session:
        body = _Body(None if is_kept or self.quantizer else _TYPES[self.format.name])
        for node in nodes:
            names = {name: body.read(name, self.types.get(name)) for name in node.inputs}
            weights = node.weights
            if self.quantizer and node.matrices and not is_kept:
                weights = self.quantizer.node(node).weights
                names[node.inputs[0]] = body.read(_QUANTIZED, np.dtype(np.float32))
            # A table is not rounded whole: the rows that are taken from it are.
            elif body.to and node.layer != "Gather":
                weights = {name: self.format.round(w) for name, w in weights.items()}
            for name, w in (node.settings | weights).items():
                names[name] = body.constant(np.asarray(w), name, is_shared=name in node.settings)
            body.add(node, names, [self.types.get(y) == np.float32 for y in node.outputs])
        try:
            session = _built(body, outputs, self.model.proto)
        except Exception as error:
            raise Unsupported(str(error)) from error
        return _Session(session, body.fed, list(body.inputs), outputs)


class _Body:
    """The nodes of a piece. With `to`, each float that is read or written goes through that type."""

    def __init__(self, to: int | None) -> None:
        self.to, self.nodes = to, list[Any]()
        self.inputs: dict[str, Any] = {}
        self.fed: Blobs = {}
        self.constants: Blobs = {}
        self._names: dict[str, str] = {}

    def read(self, name: str, dtype: Any) -> str:
        if name not in self._names:
            self.inputs[name], self._names[name] = dtype, name
            if self.to and dtype == np.float32:
                self._names[name] = self._round(name, f"{name} rounded")
        return self._names[name]

    def constant(self, values: Array, name: str, is_shared: bool) -> str:
        name = name if is_shared else f"{name} {len(self.nodes)}"
        (self.fed if values.size > _FED else self.constants)[name] = np.require(values, None, "C")
        return name

    def add(self, node: Any, names: dict[str, str], are_floats: list[bool]) -> None:
        proto = type(node.proto)()
        proto.CopyFrom(node.proto)
        proto.input[:] = [names.get(x, x) for x in proto.input]
        self.nodes.append(proto)
        self._names |= {y: y for y in node.outputs}
        for y, is_float in zip(node.outputs, are_floats, strict=True):
            if self.to and is_float and node.layer not in _MOVES:
                proto.output[list(proto.output).index(y)] = f"{y} unrounded"
                self._round(f"{y} unrounded", y)

    def _round(self, source: str, name: str) -> str:
        self.nodes += [
            helper.make_node("Cast", [source], [f"{name} narrow"], to=self.to),
            helper.make_node("Cast", [f"{name} narrow"], [name], to=TensorProto.FLOAT),
        ]
        return name


def _built(body: _Body, outputs: list[str], original: Any) -> Any:
    types = body.inputs | {name: w.dtype for name, w in body.fed.items()}
    graph = helper.make_graph(
        body.nodes,
        "piece",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
            for name, dtype in types.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(w, name) for name, w in body.constants.items()],
    )
    versions = original.opset_import
    model = helper.make_model(graph, opset_imports=versions, ir_version=max(original.ir_version, 7))
    if body.to == TensorProto.BFLOAT16:
        model = _with_bfloat16(model)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 4
    # There are dozens of sessions. Each would keep its own threads spinning, and its own memory.
    settings.intra_op_num_threads, settings.enable_cpu_mem_arena = 1, False
    return onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )


def _with_bfloat16(model: Any) -> Any:
    """In an opset that has it. The converter is slow, and most operators did not change on the way."""
    opset = next(each for each in model.opset_import if each.domain in _STANDARD)
    if opset.version >= _BFLOAT16_OPSET:
        return model
    kinds = {node.op_type for node in model.graph.node if node.domain in _STANDARD}
    if any(_signature(kind, opset.version) != _signature(kind, _BFLOAT16_OPSET) for kind in kinds):
        return version_converter.convert_version(model, _BFLOAT16_OPSET)
    opset.version = _BFLOAT16_OPSET
    return model


def _signature(kind: str, opset: int) -> Any:
    schema = defs.get_schema(kind, opset)
    defaults = {name: each.default_value for name, each in schema.attributes.items()}
    return [each.name for each in schema.inputs], defaults, schema.deprecated


def _multiply_adds(node: Any, blobs: Blobs) -> int:
    y = blobs[node.outputs[0]]
    for name, axis in node.matrices.items():
        return y.size * node.weights[name].size // node.weights[name].shape[axis]
    if node.layer == "MatMul" and node.proto.input[0] in blobs:
        return y.size * math.prod(blobs[node.proto.input[0]].shape[-1:])
    return 0
