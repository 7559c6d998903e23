"""The ncnn wheel: networks in, blobs out, and what its build does on this processor."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from workbench.errors import Crashed, Unsupported
from workbench.files.ncnn_param import Line, format_lines
from workbench.numerics.arrays import Array
from workbench.numerics.formats import BFLOAT16, FLOAT16
from workbench.numerics.precision import PRESETS, Precision


def flags(precision: Precision) -> dict[str, bool]:
    """ncnn's options for it."""
    is_half = precision.format == FLOAT16
    return {
        "use_fp16_packed": is_half,
        "use_fp16_storage": is_half and not precision.packed_only,
        "use_fp16_arithmetic": precision.arithmetic == FLOAT16,
        "use_bf16_storage": precision.format == BFLOAT16,
    }


def is_honoured(net: Any, precision: Precision) -> bool:
    """ncnn turns off, in silence, what a device cannot do."""
    return all(getattr(net.opt, flag) for flag, is_on in flags(precision).items() if is_on)


@cache
def wheel() -> Any:
    try:
        import ncnn
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "ncnn":
            raise Unsupported("ncnn is not installed: `pip install ncnn`") from error
        raise Unsupported(
            f"ncnn did not load ({error}): `pip install --force-reinstall ncnn`"
        ) from error
    if not hasattr(ncnn, "Net"):
        raise Unsupported(f"{ncnn} is not the ncnn wheel. Rename it, or `pip install ncnn`")
    if not hasattr(ncnn.Net, "load_model_mem"):
        raise Unsupported(
            f"ncnn {ncnn.__version__} is too old: it cannot load weights from memory."
            " `pip install --upgrade ncnn`"
        )
    return ncnn


def new_net(precision: Precision, packing: bool) -> Any:
    class Net(wheel().Net):  # type: ignore[misc]
        """Unlike ncnn's, it takes attributes."""

    net = Net()
    for flag, is_on in flags(precision).items():
        setattr(net.opt, flag, is_on)
    net.opt.use_packing_layout = packing
    net.opt.use_vulkan_compute = net.opt.lightmode = False
    return net


def extract(
    net: Any, feeds: dict[str, Array], names: Sequence[str]
) -> tuple[list[Array], list[tuple[int, int]], float]:
    """The blobs unpacked and widened, the (pack, bits) that each really had, and the seconds."""
    extractor = net.create_extractor()
    extractor.set_light_mode(False)
    for name, values in feeds.items():
        copy = np.array(values, order="C")  # ncnn.Mat ignores strides, and only borrows
        extractor.input(name, wheel().Mat(copy).clone())
    start = time.perf_counter()
    raw = [_blob(extractor, name, 1) for name in names]
    seconds = time.perf_counter() - start
    outputs = [np.array(_unpacked(_blob(extractor, name, 0))) for name in names]
    return outputs, [(mat.elempack, mat.elembits()) for mat in raw], seconds


def _blob(extractor: Any, name: str, form: int) -> Any:
    status, mat = extractor.extract(name, form)
    if status or mat.empty():
        raise Crashed(f"ncnn gave no blob {name!r}: it returned {status}.")
    return mat


def _unpacked(mat: Any) -> Any:
    """With packing off ncnn hands over what a Packing layer made, and reading that segfaults."""
    return mat if mat.elempack == 1 else wheel().convert_packing(mat, 1)


@cache
def cpu_traits() -> dict[str, Any]:
    """What this build does on this processor, found by running a ReLU."""

    def relu(preset: str, value: float) -> tuple[float, int, int]:
        net = new_net(PRESETS[preset], packing=True)
        net.load_param_mem(
            format_lines(
                [Line("Input", "a", (), ("a",), {}), Line("ReLU", "b", ("a",), ("b",), {})]
            )
        )
        net.load_model_mem(b"")
        outputs, raw, _ = extract(net, {"a": np.full((16, 4, 4), value, np.float32)}, ["b"])
        return float(outputs[0].flat[0]), *raw[0]

    tie, above = (relu("bf16s", 1 + part * 2.0**-7)[0] > 1 for part in (0.5, 0.75))
    return {
        "pack": max(relu("fp32", 1)[1], relu("fp16a", 1)[1]),
        "fp16": relu("fp16s", 1)[2] == 16,
        "bf16 rounding": "away" if tie else "nearest" if above else "truncate",
    }
