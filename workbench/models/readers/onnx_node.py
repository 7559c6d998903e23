"""One ONNX node. What does not map onto our layers, onnx.reference evaluates."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import helper

from workbench.errors import require
from workbench.files.paths import naming
from workbench.models.graph import Node, Outputs, Work
from workbench.models.readers.failures import from_library
from workbench.models.readers.onnx_call import Call
from workbench.models.readers.onnx_file import reads, tensors
from workbench.models.readers.onnx_layers import MAPPINGS
from workbench.models.readers.onnx_operators import RUNTIME_DOMAIN, Evaluator
from workbench.models.readers.onnx_quantized import OUTPUT_SCALES, QUANTIZED, dequantized, quantized
from workbench.numerics.arrays import Array, is_float
from workbench.testcases.case import Case, case

# Their other inputs are sizes and thresholds, which stay in float32 in a 16-bit model.
_ONLY_FIRST_IS_DATA = ("Resize", "Upsample")
# Of the second input of each product: the axis of its output channels.
_OUTPUT_AXES = {"Conv": 0, "ConvTranspose": 1, "MatMul": -1, "Gemm": -1, "Attention": -1}
# Their results depend on float32's very bits.
_IN_FLOAT32 = ("BitCast", "QuantizeLinear", "DynamicQuantizeLinear")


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

    @property
    def is_quantized(self) -> bool:
        return self.layer in QUANTIZED

    @property
    def matrices(self) -> dict[str, int]:
        axis = 0 if self.params.get("transB") else _OUTPUT_AXES.get(self.layer)
        name = "".join(self.proto.input[1:2])
        is_product = axis is not None and name in self.weights and self.weights[name].ndim > 1
        return {name: axis or 0} if is_product and self.proto.input[0] in self.inputs else {}

    @property
    def input_channels(self) -> int:
        return 1 if self.layer.startswith("Conv") else -1

    def _output_scale(self, blobs: Mapping[str, Array]) -> list[Any]:
        """With the zero point. They are None if the output is not quantised."""
        place = OUTPUT_SCALES.get(self.layer, len(self.proto.input))
        names = [*self.proto.input[place:], "", ""][:2]
        return [self.settings.get(name, blobs.get(name)) for name in names]

    def dequantized(self, output: Array, blobs: Mapping[str, Array]) -> Array:
        scale, zero = self._output_scale(blobs)
        return output if scale is None else dequantized(output, scale, zero)

    def quantized(self, values: Array, output: Array, blobs: Mapping[str, Array]) -> Array:
        scale, zero = self._output_scale(blobs)
        return values if scale is None else quantized(values, scale, zero, output.dtype)

    def _by_name(self, operands: Outputs) -> dict[str, Array]:
        return {**self.settings, **self.weights, **dict(zip(self.inputs, operands, strict=True))}

    def work(self, operands: Outputs) -> Work | None:
        if self.layer not in MAPPINGS or self.proto.domain or len(self.outputs) > 1:
            return None
        values = self._by_name(operands)
        given = [values.get(name) for name in self.proto.input]
        if not is_float(given[0]) or any(x is not None and not x.size for x in given):
            return None
        constant = [name in self.weights for name in self.proto.input]
        call = Call(self.layer, given, self.params, self.opsets[""], self.outputs[0], constant)
        with from_library("its attributes do not fit its inputs"):
            return MAPPINGS[self.layer](call)

    @cached_property
    def evaluator(self) -> Any:
        def untyped(names: Collection[str]) -> list[Any]:
            return [helper.make_empty_tensor_value_info(name) for name in names]

        inputs = untyped({*self.inputs, *self.weights, *self.settings})
        graph = helper.make_graph([self.proto], "node", inputs, untyped(self.outputs))
        return Evaluator(graph, dict(self.opsets), functions=list(self.functions))

    @cached_property
    def _arithmetic(self) -> Any:
        """A subgraph or a function has constants of its own, and onnx.reference mixes no types."""
        is_function = self.proto.domain not in ("", RUNTIME_DOMAIN)
        if is_function or any(each.HasField("g") for each in self.proto.attribute):
            own = (helper.tensor_dtype_to_np_dtype(each.data_type) for each in tensors(self.proto))
            return next((dtype for dtype in own if _is_rounded(np.empty(0, dtype))), np.float32)
        return np.float32 if self.layer in _IN_FLOAT32 else np.float64

    def evaluate(
        self, operands: Outputs, store: Callable[[Array], Array], only_weights: bool = False
    ) -> Outputs:
        def loaded(name: str, x: Array) -> Array:
            if not _is_rounded(x):
                return x
            is_data = self.layer not in _ONLY_FIRST_IS_DATA or name == self.proto.input[0]
            is_stored = (
                is_data and name not in self.settings and (name in self.weights or not only_weights)
            )
            return np.asarray(store(x) if is_stored else x, self._arithmetic)

        feeds = {name: loaded(name, x) for name, x in self._by_name(operands).items()}
        with from_library("onnx.reference cannot evaluate it"):
            results = self.evaluator.run(None, feeds)
        require(
            all(isinstance(y, np.ndarray | np.generic) for y in results),
            "it makes a sequence or an optional. Only tensors are supported.",
        )
        outputs = [np.asarray(y) for y in results]
        require(
            all(y.dtype.kind not in "OSU" for y in outputs),
            "it makes strings, which are not supported.",
        )
        return [np.asarray(store(y)) if _is_rounded(y) and not only_weights else y for y in outputs]

    def case(self, operands: Outputs) -> Case:
        if work := self.work(operands):
            return work.cases[0]
        values = self._by_name(operands)
        names = [name for name in (*self.inputs, *self.weights) if _is_rounded(values[name])]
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


def _is_rounded(x: Array) -> bool:
    """An 8-bit float is quantised data, which keeps its type as integers do."""
    return is_float(x) and x.itemsize > 1


def _attribute(proto: Any) -> Any:
    value = helper.get_attribute_value(proto)
    return value.decode() if isinstance(value, bytes) else value


def read_node(
    proto: Any, model: Any, opsets: Mapping[str, int], constants: Mapping[str, Array], where: str
) -> OnnxNode:
    names = list(dict.fromkeys(reads(proto)))
    given = {name: constants[name] for name in names if name in constants}
    data = proto.input[:1] if proto.op_type in _ONLY_FIRST_IS_DATA else names
    weights = {name: x for name, x in given.items() if _is_rounded(x) and name in data}
    if proto.op_type in QUANTIZED:  # its scales stay as they are at any precision
        weights = {}
    with naming(where), from_library(f"the node {proto.name!r} has a bad attribute"):
        params = {each.name: _attribute(each) for each in proto.attribute}
    return OnnxNode(
        name=proto.name,
        layer=proto.op_type,
        inputs=tuple(name for name in names if name not in constants),
        outputs=tuple(filter(None, proto.output)),
        where=where,
        params=params,
        weights=weights,
        settings={name: x for name, x in given.items() if name not in weights},
        proto=proto,
        opsets=opsets,
        functions=model.functions,
    )
