"""Real MNN, from its Python wheel, on the CPU. A case runs as a small .mnn model."""

import math
import time
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Blobs, Job, Ran, Result
from workbench.backends.engines.mnn_file import encoded
from workbench.backends.engines.mnn_operators import OPERATORS, as_table, built
from workbench.backends.engines.network import Fed, Network
from workbench.backends.engines.translated import Translated, installed
from workbench.backends.process.serving import running
from workbench.errors import Crashed, Unsupported
from workbench.layers.record import Params
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FORMATS, Format
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.testcases.case import Case

PACK = 4
MODES = {"normal": 0, "high": 1, "low": 2}
_LOW_BF16 = 3
_WINOGRAD_MEMORY_LEVEL = 3  # a hint, which at 0 turns Winograd off
_TILE = 8  # the largest
_STEPS = ("stride_w", "stride_h", "dilation_w", "dilation_h")
_STRASSEN_FROM = 48  # below this length of any side, its estimates never find a gain


@cache
def wheel() -> Any:
    """Never import MNN.tools: it installs a package, and sends usage data."""
    mnn = installed("MNN", "mnn")
    if not hasattr(mnn, "expr"):
        raise Unsupported(f"{mnn} is not the MNN wheel. Rename it, or `pip install MNN`")
    return mnn


def _variable(x: Array, layout: str = "NCHW") -> Any:
    expr, is_float = wheel().expr, x.dtype.name in FORMATS
    values = np.array(x, "float32" if is_float else "int32", order="C")
    return expr.const(
        values, list(x.shape), getattr(expr, layout), expr.float if is_float else expr.int
    )


def _read(variable: Any) -> Array:
    """`read` only borrows, and gives a packed tensor as it lies."""
    expr = wheel().expr
    if variable.data_format == expr.NC4HW4:
        variable = expr.convert(variable, expr.NCHW)
    return np.array(variable.read())


def _runtime(mode: int, threads: int = 1, winograd: bool = True) -> Any:
    """The loader's own thread_num has no effect."""
    settings = {"backend": 0, "precision": mode, "numThread": threads}
    runtime = wheel().nn.create_runtime_manager((settings,))
    if not winograd:
        runtime.set_hint(_WINOGRAD_MEMORY_LEVEL, 0)
    return runtime


def _module(path: Any, inputs: Sequence[str], outputs: Sequence[str], runtime: Any) -> Any:
    return wheel().nn.load_module_from_file(
        str(path), list(inputs), list(outputs), runtime_manager=runtime
    )


def _forward(module: Any, inputs: Sequence[Any]) -> tuple[Array, ...]:
    outputs = module.onForward(list(inputs))
    if not outputs:
        raise Crashed("MNN gave no outputs.")
    return tuple(map(_read, outputs))


def _loaded(network: Network, names: Sequence[str], pack: int, runtime: Any) -> Any:
    net, inputs, outputs = built(network, names, pack > 1)
    with TemporaryDirectory(prefix="workbench-") as folder:
        path = Path(folder, "layer.mnn")
        path.write_bytes(encoded(installed("flatbuffers", "mnn"), as_table(net, outputs)))
        return _module(path, inputs, outputs, runtime), net


def ends_of(path: Path, outputs: Sequence[str]) -> tuple[dict[str, tuple[Shape, str]], list[str]]:
    """The shape and type of each of a model's inputs, and the names of its outputs."""
    info, expr = _module(path, (), outputs, _runtime(MODES["normal"])).get_info(), wheel().expr
    types = {expr.float: "float32", expr.int: "int32"}
    inputs = dict(zip(info["inputNames"], info["inputs"], strict=True))
    if any(x.dtype not in types for x in inputs.values()):
        raise Unsupported("it is fed only float32 and int32 here")
    declared = {name: (tuple(x.shape), types[x.dtype]) for name, x in inputs.items()}
    return declared, info["outputNames"]


@cache
def _storage(mode: int) -> Format:
    """What this build stores in a precision mode on this processor, found by running a ReLU."""
    x = np.full((1, 16, 2, 2), 1 + 2.0**-10 + 2.0**-20, "float32")
    network = Network("mnn", OPERATORS, {}, "float32", ())
    module, _ = _loaded(network, [network.Relu(x.view(Fed))], PACK, _runtime(mode))
    kept = _forward(module, [_variable(x)])[0].flat[0]
    return FLOAT32 if kept == x.flat[0] else FLOAT16 if kept > 1 else BFLOAT16


@dataclass(frozen=True, kw_only=True)
class Mnn(Translated):
    name: str = "mnn"
    mode: str = "normal"  # for fp32
    winograd: bool = True
    loads: ClassVar[str | None] = ".mnn"
    switches: ClassVar[tuple[str, ...]] = ("mode", "winograd")
    choices: ClassVar[dict[str, Any]] = {"mode": MODES}

    def operators(self) -> Container[str]:
        return OPERATORS

    def device_name(self) -> str:
        return f"MNN {wheel().version()}, CPU"

    def widest_pack(self) -> int:
        return PACK

    def declares(self, case: Case, precision: Precision) -> Precision:
        """MNN chooses an algorithm by its estimates of cost, so this is the noisiest that it may."""
        precision, p = super().declares(case, precision), case.params
        if case.layer in ("InnerProduct", "MultiHeadAttention", "Convolution1D"):
            p = Params({**p, "kernel_h": 1, "kernel_w": p.get("kernel_w", 1)})
        elif case.layer not in ("Convolution", "ConvolutionDepthWise"):
            return precision
        if 1 < p.get("group", 1) == len(case.inputs[0]) == p.num_output:
            return precision
        channels, *plane = case.output_shapes[0]
        if p.kernel_w == p.kernel_h == 1:
            is_large = min(channels, math.prod(plane), len(case.inputs[0])) >= _STRASSEN_FROM
            return replace(precision, algorithm="Strassen") if is_large else precision
        is_square = p.kernel_w == p.kernel_h < _TILE
        if not (self.winograd and is_square and all(p[step] == 1 for step in _STEPS)):
            return precision
        fills_a_tile = math.prod(plane) >= (_TILE + 1 - p.kernel_w) ** 2
        is_largest = fills_a_tile and precision.format == FLOAT32
        return replace(precision, algorithm="Winograd8" if is_largest else "F(6,3)")

    def _mode(self, options: Options) -> int:
        """The precision mode that does what the options ask."""
        precision = options.declared
        if precision.format.bits > 32:
            raise Unsupported("MNN has no fp64")
        if options.pack not in (1, PACK):
            raise Unsupported("MNN has NC4HW4 only, so its packs are 1 and 4")
        if precision.format == FLOAT16 and precision.arithmetic != FLOAT16:
            raise Unsupported("where MNN stores float16 it computes in it too, which is fp16a")
        modes = {FLOAT32: MODES[self.mode], FLOAT16: MODES["low"], BFLOAT16: _LOW_BF16}
        if (stored := _storage(modes[precision.format])) != precision.format:
            raise Unsupported(f"on this processor, MNN's mode for {precision} stores {stored.name}")
        return modes[precision.format]

    def execute(self, job: Job) -> Result:
        return self._copied(job) if job.case.layer == "CopyBuffer" else super().execute(job)

    def _copied(self, job: Job) -> Result:
        p, x, expr, ran = job.case.params, job.case.inputs[0], wheel().expr, self.ran(job)
        ends, devices = {p.source, p.target}, {p.first_device, p.second_device}
        if not (ends <= {"NCHW", "NHWC"} and devices <= {"NCHW", "NHWC", "NC4HW4"}):
            raise Unsupported("MNN's wheel takes and gives NCHW or NHWC, and packs only by 4")
        if job.placement.name not in ("fp32", "int32"):
            raise Unsupported("MNN's wheel copies only float32 and int32")
        with running(self.timeout):
            y = _variable(x, p.source)
            for layout in (p.first_device, p.second_device, p.target):
                y = expr.convert(y, getattr(expr, layout))
            return Result((_read(y),), replace(ran, operators=("ConvertTensor",)))

    def run(self, job: Job, network: Network, names: Sequence[str], ran: Ran) -> Result:
        options, mode = job.options, self._mode(job.options)
        for x in network.feeds.values():
            if x.dtype.name not in ("float32", "int32", "bool", _storage(mode).name):
                raise Unsupported(f"MNN's wheel takes no {x.dtype} inputs")
        module, net = _loaded(
            network, names, options.pack, _runtime(mode, options.threads, self.winograd)
        )
        feeds = [_variable(x) for x in network.feeds.values()]
        start = time.perf_counter()
        with running(self.timeout):
            outputs = _forward(module, feeds)
        seconds = time.perf_counter() - start
        named = next((name for name, each in MODES.items() if each == mode), "low bf16")
        ran = replace(
            ran,
            device=f"{ran.device}, precision mode {named}",
            pack=PACK if net.packed else 1,
            operators=tuple(dict.fromkeys(net.used)),
        )
        return Result(outputs, ran, seconds)

    def run_whole(
        self, graph: str, weights: str, options: Options, fed: Blobs, names: Sequence[str]
    ) -> Blobs:
        self.require_known(options)
        if options.declared.is_quantized or options.pack != PACK:
            raise Unsupported("a model's own file says what is packed, and what is in int8")
        runtime = _runtime(self._mode(options), options.threads, self.winograd)
        module, expr = _module(weights, (), names, runtime), wheel().expr
        info, results = module.get_info(), []
        layouts = dict(
            zip(info["inputNames"], (x.data_format for x in info["inputs"]), strict=True)
        )
        for sample in fed:
            feeds = [
                expr.convert(_variable(sample[name], "NHWC" if each == expr.NHWC else "NCHW"), each)
                for name, each in layouts.items()
            ]
            with running(self.timeout):
                results.append(dict(zip(names, _forward(module, feeds), strict=True)))
        return results
