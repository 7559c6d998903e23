"""Real onnxruntime. A case runs as a small ONNX model."""

import ctypes
import json
import os
import re
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Blobs, Job, Ran, Result
from workbench.backends.engines.network import Fed, Network
from workbench.backends.engines.translated import Translated, installed
from workbench.backends.process.serving import running
from workbench.errors import Unsupported
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16, FLOAT32
from workbench.options import Options

_OPSET, _IR_VERSION = 23, 11
_CPU = "CPUExecutionProvider"
_BLOCKED = "com.microsoft.nchwc"
LEVELS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
# How it says that it has no such kernel, type or version. Any other error is a crash.
_REFUSAL = re.compile(
    "NOT_IMPLEMENTED|Type Error|unsupported type|fallback to CPU EP|Unsupported model IR|"
    "official released onnx opset|not a registered function",
    re.IGNORECASE,
)


@cache
def _modules() -> tuple[Any, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return installed("onnxruntime", "onnxruntime"), installed("onnx", "onnxruntime")


@cache
def _operators() -> frozenset[str]:
    schemas = _modules()[1].defs.get_all_schemas_with_history()
    names = (each.name for each in schemas if not each.domain and each.since_version <= _OPSET)
    return frozenset({*names, "Pool3D"})


def _element(dtype: Any) -> int:
    return _modules()[1].helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _model(network: Network, names: Sequence[str]) -> bytes:
    onnx = _modules()[1]
    helper, nodes = onnx.helper, []
    constants: list[Any] = []

    def named(x: str | Array) -> str:
        if isinstance(x, str):
            return x
        constants.append(onnx.numpy_helper.from_array(x, f"c{len(constants)}"))
        return constants[-1].name

    for step in network.steps:
        operands, attributes = list(step.operands), dict(step.attributes)
        if step.operator == "Cast":
            attributes["to"] = _element(attributes["to"])
        if step.operator == "Resize":  # its inputs are a region, scales and sizes
            target = attributes.pop("target")
            operands += [""] * (1 if target.dtype.kind == "f" else 2) + [target]
            attributes["nearest_mode"] = "floor"
        inputs = [named(x) for x in operands]
        nodes.append(helper.make_node(step.operator, inputs, step.outputs, **attributes))
    feeds = network.feeds.items()
    fed = [helper.make_tensor_value_info(name, _element(x.dtype), x.shape) for name, x in feeds]
    outputs = [helper.make_empty_tensor_value_info(name) for name in names]
    graph = helper.make_graph(nodes, "layer", fed, outputs, constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION
    ).SerializeToString()


def _as_array(value: Any) -> Array:
    """The wheel knows no numpy type for bfloat16."""
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape())))
    return np.frombuffer(data, "bfloat16").reshape(value.shape())


@dataclass(frozen=True, kw_only=True)
class OnnxRuntime(Translated):
    name: str = "onnxruntime"
    provider: str = _CPU
    optimization: str = "all"
    loads: ClassVar[str | None] = ".onnx"
    switches: ClassVar[tuple[str, ...]] = ("provider", "optimization")
    choices: ClassVar[dict[str, Any]] = {"optimization": LEVELS}

    def operators(self) -> Container[str]:
        return _operators()

    def device_name(self) -> str:
        runtime = _modules()[0]
        if self.provider not in (providers := runtime.get_available_providers()):
            raise Unsupported(f"onnxruntime has no {self.provider!r} here: it has {providers}")
        return (
            f"onnxruntime {runtime.__version__}, {self.provider}, optimization {self.optimization}"
        )

    def widest_pack(self) -> int:
        return _block() if (self.provider, self.optimization) == (_CPU, "all") else 1

    def require_known(self, options: Options) -> None:
        super().require_known(options)
        if options.pad_channels:
            raise Unsupported("onnxruntime pads channels only inside its own blocks")
        if options.declared.arithmetic == FLOAT16 and self.provider == _CPU:
            raise Unsupported("on the CPU, onnxruntime computes float16 in float32, which is fp16s")

    def _session(self, model: bytes, options: Options, saved: Path | None = None) -> Any:
        """With `saved`, it is one layer: the provider must take all of it, and says what it made."""
        runtime = _modules()[0]
        settings = runtime.SessionOptions()
        settings.graph_optimization_level = getattr(
            runtime.GraphOptimizationLevel, LEVELS[self.optimization]
        )
        settings.intra_op_num_threads, settings.log_severity_level = options.threads, 4
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if saved:
            settings.optimized_model_filepath = str(saved)
        if saved and self.provider != _CPU:
            settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        off = ["NchwcTransformer"] if options.pack == 1 else []
        try:
            return runtime.InferenceSession(
                model, settings, [self.provider], disabled_optimizers=off, enable_fallback=0
            )
        except Exception as error:
            if saved and not _REFUSAL.search(str(error)):
                raise
            raise Unsupported(f"onnxruntime refuses it: {str(error).strip()}") from None

    def _optimized(self, model: bytes, options: Options) -> tuple[Any, Any]:
        """A session, and the graph that it runs."""
        with TemporaryDirectory(prefix="workbench-") as folder:
            path = Path(folder, "optimized.onnx")
            return self._session(model, options, path), _modules()[1].load(path).graph

    def run(self, job: Job, network: Network, names: Sequence[str], ran: Ran) -> Result:
        session, graph = self._optimized(_model(network, names), job.options)
        pack = _block() if any(node.domain == _BLOCKED for node in graph.node) else 1
        if pack > job.options.pack:
            raise Unsupported(
                f"onnxruntime packs this case by {pack}, and cannot be held to {job.options.pack}"
            )
        arrays = {name: np.array(x, order="C") for name, x in network.feeds.items()}
        wrap = _modules()[0].OrtValue.ortvalue_from_numpy_with_onnx_type
        feeds = {name: wrap(x, _element(x.dtype)) for name, x in arrays.items()}
        start = time.perf_counter()
        with running(self.timeout):
            values = session.run_with_ort_values(list(names), feeds)
        seconds = time.perf_counter() - start
        operators = tuple(dict.fromkeys(node.op_type for node in graph.node))
        ran = replace(ran, pack=pack, operators=operators)
        return Result(tuple(map(_as_array, values)), ran, seconds)

    def run_whole(
        self, graph: str, weights: str, options: Options, fed: Blobs, names: Sequence[str]
    ) -> Blobs:
        self.device_name()
        self.require_known(options)
        if options.declared.format not in (FLOAT32, FLOAT16) or options.declared.is_quantized:
            raise Unsupported(
                "it runs a model in fp32 or fp16s, and in int8 where the file says so"
            )
        if options.pack not in (1, self.widest_pack()):
            raise Unsupported(f"it packs a model by {self.widest_pack()} or not at all")
        onnx = _modules()[1]
        model = onnx.load(weights, "protobuf")
        if options.declared.format == FLOAT16:
            convert = installed("onnxruntime.transformers.float16", "onnxruntime")
            model = convert.convert_float_to_float16(
                model,
                min_positive_val=FLOAT16.smallest,
                max_finite_val=FLOAT16.largest,
                keep_io_types=True,
                node_block_list=json.loads(graph),
            )
        known = {each.name for each in model.graph.output}
        model.graph.output.extend(
            onnx.helper.make_empty_tensor_value_info(name) for name in names if name not in known
        )
        session, results = self._session(model.SerializeToString(), options), []
        to_numpy = onnx.helper.tensor_dtype_to_np_dtype
        types = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
        for sample in fed:
            feeds = {name: x.astype(to_numpy(types[name])) for name, x in sample.items()}
            with running(self.timeout):
                outputs = session.run(list(names), feeds)
            widened = (y.astype("float32") if y.dtype == np.float16 else y for y in outputs)
            results.append(dict(zip(names, widened, strict=True)))
        return results


@cache
def _block() -> int:
    """The channels in a block of its NCHWc layout here: it pads one filter to as many."""
    network = Network("onnxruntime", _operators(), {}, "float32", ())
    y = network.Conv(np.ones((1, 1, 3, 3), "float32").view(Fed), np.ones((1, 1, 3, 3)))
    graph = OnnxRuntime()._optimized(_model(network, [y]), Options(pack=4))[1]
    return max(tensor.dims[0] for tensor in graph.initializer)
