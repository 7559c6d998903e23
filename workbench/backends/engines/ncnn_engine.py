"""Real ncnn, from its Python wheel, on the CPU or on Vulkan. A case runs as a one-layer network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from workbench.backends.base import Backend, Blobs, Job, Ran, Result
from workbench.backends.engines.ncnn_wheel import cpu_traits, extract, is_honoured, new_net, wheel
from workbench.backends.process.serving import running
from workbench.errors import Crashed, Unsupported
from workbench.files.ncnn_bin import encode_weights
from workbench.files.ncnn_param import SHAPE_HINTS, Line, format_lines, values_by_id
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import BFLOAT16, FLOAT16, FORMATS
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.tensors.layout import widest_pack
from workbench.testcases.case import Case


@dataclass(frozen=True, kw_only=True)
class Ncnn(Backend):
    name: str = "ncnn"
    winograd: bool = True
    sgemm: bool = True
    shares_heap: ClassVar[bool] = True
    loads: ClassVar[str | None] = ".param"
    largest_tile: ClassVar[str] = "F(6,3)"

    def declares(self, case: Case, precision: Precision) -> Precision:
        stores = precision.intermediates or precision.format.name
        precision, p = replace(precision, functions="fast", intermediates=stores), case.params
        is_3x3 = p.get("kernel_w") == p.get("kernel_h") == 3 and p.stride_w == p.stride_h == 1
        # Groups of several channels each run as a Convolution.
        is_dense = case.layer.startswith("Convolution") and p.get("group", 0) < p.num_output
        if not (self.winograd and is_3x3 and is_dense):
            return precision
        tiles = "float32" if precision.format == BFLOAT16 else precision.intermediates
        return replace(precision, algorithm=self.largest_tile, intermediates=tiles)

    def execute(self, job: Job) -> Result:
        case, options = job.case, job.options
        if not case.record.in_ncnn:
            raise Unsupported(f"ncnn has no layer {case.layer}")
        if options.pad_channels or not options.pack_inputs or not options.cast_inputs:
            raise Unsupported("ncnn packs and casts its own inputs, and never pads channels")
        if any(layout.channels % layout.pack for layout in job.placement.outputs):
            raise Unsupported("ncnn counts padding lanes as channels, and leaves them unset")
        if case.dtype not in ("float32", "int8", "int32"):
            raise Unsupported(f"ncnn takes no {case.dtype} inputs")
        if case.dtype == "int32" and job.placement.precision.format.bits == 16:
            raise Unsupported(
                "in 16 bits, an ncnn network narrows int32 inputs as if they were floats"
            )
        ran, precision = self.ran(job), job.placement.precision
        weights = encode_weights(case.record.weights(case.params), case.weights)
        net = self.loaded(format_lines(_lines(job)), weights, options, precision)
        names = [f"out{i}" for i in range(len(case.output_shapes))]
        feeds = {f"in{i}": x for i, x in enumerate(case.inputs)}
        if case.layer == "Cast":
            feeds["in0"] = self.cast_input(job)
        with running(self.timeout):
            outputs, raw, seconds = extract(net, feeds, names)
        outputs = [
            _as_floats(y, layout.dtype)
            if layout.dtype in FORMATS
            else _as_integers(y, layout.dtype)
            for y, layout in zip(outputs, job.placement.outputs, strict=True)
        ]
        ignored = self.ignored(net.layers()[len(case.inputs)], precision)
        return Result(tuple(outputs), self.confirmed(job, ran, net, raw), seconds, ignored=ignored)

    def ignored(self, layer: Any, precision: Precision) -> str | None:
        supported = {BFLOAT16: layer.support_bf16_storage, FLOAT16: layer.support_fp16_storage}
        if supported.get(precision.format, True):
            return None
        return f"ncnn's {layer.type} ignores {precision} on this processor"

    def cast_input(self, job: Job) -> Array:
        """A Cast from a 16-bit format takes raw bits, which the wheel accepts only as float16."""
        x, layout = job.case.inputs[0], job.placement.inputs[0]
        is_raw = job.case.params.type_from and np.dtype(layout.dtype).itemsize == 2
        return x.astype(layout.dtype).view(np.float16) if is_raw else x

    def device_name(self) -> str:
        return f"ncnn {wheel().__version__}, CPU"

    def configure(self, opt: Any, options: Options, precision: Precision) -> None:
        if precision.format == FLOAT16 and not cpu_traits()["fp16"]:
            raise Unsupported("ncnn ignores its fp16 options on this processor")
        if precision.packed_only:
            raise Unsupported("ncnn has fp16p only on Vulkan")
        if options.pack > cpu_traits()["pack"]:
            raise Unsupported(f"ncnn's widest pack on this processor is {cpu_traits()['pack']}")

    def loaded(self, param: str, weights: bytes, options: Options, precision: Precision) -> Any:
        """A network with our options mapped to ncnn's. They must be set before it loads."""
        net = new_net(precision, packing=options.pack > 1)
        net.opt.num_threads = options.threads
        net.opt.use_winograd_convolution, net.opt.use_sgemm_convolution = self.winograd, self.sgemm
        self.configure(net.opt, options, precision)
        if net.load_param_mem(param):
            raise Crashed("ncnn refused the parameters.", param)
        net.weights = weights  # ncnn borrows these bytes
        if net.load_model_mem(weights):
            raise Crashed("ncnn refused the weights.", param)
        return net

    def widest_pack(self) -> int:
        return cpu_traits()["pack"]

    def _whole(self, param: str, weights: bytes, options: Options) -> Any:
        """A whole network, in which each layer that can takes the precision and the widest pack."""
        precision, device = options.declared, self.device_name()
        if precision.is_quantized or precision.format.bits > 32:
            raise Unsupported(
                "it runs a model in int8 only where its file says so, and never in fp64"
            )
        if options.pack not in (1, self.widest_pack()):
            raise Unsupported(f"it packs a model by {self.widest_pack()} or not at all")
        if others := options.changed().keys() - {"pack", "precision", "threads"}:
            raise Unsupported(f"it has no setting for {', '.join(sorted(others))}")
        net = self.loaded(param, weights, options, precision)
        if not is_honoured(net, precision):
            raise Unsupported(f"it turns {precision} off on {device}")
        return net

    def run_whole(
        self, graph: str, weights: str, options: Options, fed: Blobs, names: Sequence[str]
    ) -> Blobs:
        net, results = self._whole(graph, Path(weights).read_bytes(), options), []
        for sample in fed:
            with running(self.timeout):
                results.append(dict(zip(names, extract(net, sample, names)[0], strict=True)))
        return results

    def confirmed(self, job: Job, ran: Ran, net: Any, raw: Sequence[tuple[int, int]]) -> Ran:
        """What ran, going by the layer and by its outputs before ncnn converted them."""
        layer = net.layers()[len(job.case.inputs)]
        inputs = [widest_pack(shape[0], cpu_traits()["pack"]) for shape in job.case.input_shapes]
        packs_inputs = layer.support_packing and job.options.pack > 1
        pack = max([*(pack for pack, _ in raw), *(inputs if packs_inputs else ())])
        if pack > max(job.options.pack, job.placement.pack):
            raise Unsupported(
                f"ncnn packs this case by {pack}, and cannot be held to {job.options.pack}"
            )
        rounding = (
            cpu_traits()["bf16 rounding"]
            if job.placement.precision.format == BFLOAT16
            else "nearest"
        )
        return _with_rounding(replace(ran, pack=pack), rounding, job.options)

    def source(self) -> str:
        off = "".join(
            f", {name}=False" for name in ("winograd", "sgemm") if not getattr(self, name)
        )
        return f'wb.backend("{self.name}"{off})' if off else f'"{self.name}"'


@dataclass(frozen=True, kw_only=True)
class NcnnVulkan(Ncnn):
    name: str = "ncnn-vulkan"
    largest_tile: ClassVar[str] = "F(4,3)"

    def execute(self, job: Job) -> Result:
        if job.options.pack == 4 < job.placement.pack:
            raise Unsupported("on Vulkan, ncnn has no pack wider than 4")
        return super().execute(job)

    def cast_input(self, job: Job) -> Array:
        if job.case.params.type_from > 1 or job.case.params.type_to > 1:
            raise Unsupported(
                "on Vulkan, ncnn's options decide a tensor's format, and Cast does not"
            )
        return super().cast_input(job)

    def device_name(self) -> str:
        ncnn = wheel()
        if not hasattr(ncnn, "get_gpu_count") or not ncnn.get_gpu_count():
            raise Unsupported(
                "ncnn finds no Vulkan device. Install your GPU's driver, or Mesa's for the CPU"
                " (Debian: mesa-vulkan-drivers)."
            )
        return f"ncnn {ncnn.__version__}, {ncnn.get_gpu_info(ncnn.get_default_gpu_index()).device_name()}"

    def configure(self, opt: Any, options: Options, precision: Precision) -> None:
        if options.threads != 1:
            raise Unsupported("a Vulkan device chooses its own threads")
        if options.pack != 4:
            raise Unsupported("on Vulkan, ncnn always packs by 4")
        opt.use_vulkan_compute = True

    def ignored(self, layer: Any, precision: Precision) -> None:
        return None

    def widest_pack(self) -> int:
        return 4

    def confirmed(self, job: Job, ran: Ran, net: Any, raw: Sequence[tuple[int, int]]) -> Ran:
        if not net.layers()[len(job.case.inputs)].support_vulkan:
            raise Unsupported(f"ncnn runs this {job.case.layer} on the CPU, not on Vulkan")
        if not is_honoured(net, job.placement.precision):
            raise Unsupported(f"ncnn turns {ran.precision} off on this Vulkan device")
        tensors = (*job.placement.inputs, *job.placement.outputs)
        if job.placement.precision.packed_only and any(layout.pack == 1 for layout in tensors):
            raise Unsupported("ncnn's fp16p narrows unpacked tensors too, which makes it fp16s")
        return _with_rounding(ran, "nearest", job.options)


def _as_floats(values: Array, dtype: str) -> Array:
    """The wheel calls any 16 bits that a Cast made float16."""
    return values.view(dtype).astype(np.float32) if values.itemsize == 2 else values


def _as_integers(values: Array, dtype: str) -> Array:
    """ncnn widens int8 to float on the way out, and calls int32 bits float."""
    return values.view(dtype) if dtype == "int32" else values.astype(dtype)


def _with_rounding(ran: Ran, rounding: str, options: Options) -> Ran:
    if options.declared.rounding not in (None, rounding):
        raise Unsupported(f"ncnn's rounding here is {rounding!r}")
    return replace(ran, rounding=rounding)


def _lines(job: Job) -> list[Line]:
    case = job.case

    def hints(shapes: Sequence[Shape]) -> dict[int, Any]:
        if not job.options.shape_hint:
            return {}
        # Each is dims, w, h, d, c.
        full = {1: (0, -1, -1, -1), 2: (1, 0, -1, -1), 3: (2, 1, -1, 0), 4: (3, 2, 1, 0)}
        return {
            SHAPE_HINTS: tuple(
                n for s in shapes for n in (len(s), *((*s, 1)[i] for i in full[len(s)]))
            )
        }

    bottoms = tuple(f"in{i}" for i in range(len(case.inputs)))
    tops = tuple(f"out{i}" for i in range(len(case.output_shapes)))
    values = values_by_id(case.record, case.params) | hints(case.output_shapes)
    inputs = zip(bottoms, case.input_shapes, strict=True)
    return [
        *(Line("Input", name, (), (name,), hints([shape])) for name, shape in inputs),
        # ncnn never runs an Input, so a Noop passes on what the Input above was fed.
        Line("Noop" if case.layer == "Input" else case.layer, "layer", bottoms, tops, values),
    ]
