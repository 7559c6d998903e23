"""The CPU's rows of the speed table: `python -m benchmarks.cpu`.

Each side is warm and takes turns with its peer, and its best time counts. A kernel's time is what a
report carries: its launches, without planning, builds, packing of inputs or reading of outputs.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from statistics import geometric_mean

import numpy as np

import workbench as wb
from workbench.backends.base import Job
from workbench.backends.builtin.numba_cpu import Numba
from workbench.backends.builtin.opencl import OpenCL
from workbench.backends.builtin.planning import plan
from workbench.backends.builtin.run import Run
from workbench.backends.devices.opencl_device import find_device
from workbench.backends.devices.opencl_driver import all_devices, pyopencl
from workbench.backends.engines.ncnn_engine import Ncnn, _lines
from workbench.backends.engines.ncnn_wheel import wheel
from workbench.files.ncnn_bin import encode_weights
from workbench.files.ncnn_param import Line, format_lines
from workbench.numerics.arrays import Array
from workbench.options import Options
from workbench.testcases.case import Case
from workbench.testcases.placement import place, rounded
from workbench.verdict.rules import RULES

Timed = Callable[[], float]
Measurement = tuple[str, str, float, float, float]

LARGE = (64, 500, 500)  # 64 MB, which no cache here holds
# Channels in, side, channels out, kernel and stride: layers of ResNet-18 and -50, and MobileNet.
CONVOLUTIONS = {
    "3×3": [(64, 56, 64, 3, 1), (64, 56, 128, 3, 2), (128, 28, 128, 3, 1), (256, 14, 256, 3, 1),
            (512, 7, 512, 3, 1), (3, 224, 32, 3, 2)],
    "1×1": [(32, 112, 64, 1, 1), (64, 56, 256, 1, 1), (144, 56, 24, 1, 1), (512, 28, 128, 1, 1),
            (512, 14, 512, 1, 1), (1024, 7, 1024, 1, 1)],
    "depthwise": [(32, 112, 32, 3, 1), (64, 112, 64, 3, 2), (128, 56, 128, 3, 1),
                  (256, 28, 256, 3, 1), (512, 14, 512, 3, 1), (1024, 7, 1024, 3, 1)],
}  # fmt: skip


def best_in_turns(*sides: Timed, turns: int = 5, repeats: int = 6) -> list[float]:
    """Between turns, the other side's idle threads get time to stop spinning."""
    best = [math.inf] * len(sides)
    for _ in range(turns):
        for index, side in enumerate(sides):
            time.sleep(0.025)
            best[index] = min(best[index], *(side() for _ in range(repeats)))
    return best


def job_of(case: Case, **options: object) -> Job:
    chosen = Options(**options)
    placement = place(case, chosen)
    return Job(rounded(case, placement), chosen, placement)


def on_numba(job: Job) -> Timed:
    backend, run = Numba(), Run(job, target="numba")
    plan(run)
    return lambda: sum(backend.launch(each, job) for each in run.launches)


def on_ncnn(job: Job) -> Timed:
    """Its input is packed already, and it has its default memory pools.

    ncnn copies whatever is extracted, so a Crop keeps only one pack. The time of that is taken off.
    """
    case, ncnn = job.case, wheel()
    crop = Line(
        "Crop", "crop", ("out0",), ("corner",), {3: 1, 4: 1, 5: 8, 31: 128}
    )  # on one thread
    param = format_lines([*_lines(job), crop])
    weights = encode_weights(case.record.weights(case.params), case.weights)
    net = Ncnn(winograd=False).loaded(param, weights, job.options, job.placement.precision)

    def fed(blob: str, values: Array, pack: int) -> Timed:
        mat = ncnn.convert_packing(ncnn.Mat(values).clone(), pack)

        def timed() -> float:
            extractor = net.create_extractor()
            extractor.input(blob, mat)
            start = time.perf_counter()
            status, _ = extractor.extract("corner", 1)
            seconds = time.perf_counter() - start
            assert status == 0
            return seconds

        return timed

    whole = fed("in0", np.array(case.inputs[0]), job.placement.inputs[0].pack)
    cropping = fed("out0", np.zeros(case.output_shapes[0], np.float32), 8)
    overhead = min(cropping() for _ in range(10))
    return lambda: whole() - overhead


def convolution(kind: str, inputs: int, side: int, outputs: int, kernel: int, stride: int) -> Case:
    layer, extra = "Convolution", {}
    if kind == "depthwise":
        layer, extra = "ConvolutionDepthWise", {"group": inputs}
    geometry = {"kernel_w": kernel, "stride_w": stride, "pad_left": kernel // 2}
    return wb.case(
        layer, (inputs, side, side), num_output=outputs, bias_term=1, **geometry, **extra
    )


def convolutions() -> Iterator[Measurement]:
    for threads in (1, 2):
        for kind, shapes in CONVOLUTIONS.items():
            jobs = (job_of(convolution(kind, *each), pack=8, threads=threads) for each in shapes)
            times = [best_in_turns(on_numba(job), on_ncnn(job)) for job in jobs]
            ours, theirs = map(geometric_mean, zip(*times, strict=True))
            work = f"numba {kind} convolution, {threads} thread(s), mean of {len(shapes)} shapes"
            yield work, "ncnn without Winograd", ours, theirs, 1.0


def on_opencl_cpu(job: Job, name: str, stack: ExitStack) -> Timed:
    backend, device, run = OpenCL(), find_device(name), Run(job, target="opencl-cpu")
    plan(run)
    memory = stack.enter_context(device.holding(run.buffers))
    return lambda: sum(backend.launch(device, each, memory, job) for each in run.launches)


def clocked(function: Callable[[], object]) -> Timed:
    def timed() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return timed


def device_copy(name: str, *arrays: Array) -> Timed:
    cl, device = pyopencl(), find_device(name)
    source, target = (
        cl.Buffer(device.context, cl.mem_flags.USE_HOST_PTR, hostbuf=x) for x in arrays
    )
    return clocked(lambda: cl.enqueue_copy(device.queue, target, source).wait())


def streams() -> Iterator[Measurement]:
    """The peer's time is that of a copy which reads and writes as many bytes in all."""
    x = np.random.default_rng(0).standard_normal(LARGE, np.float32)
    target = np.empty_like(x)
    jobs = {
        "Cast fp32 to fp16": lambda: job_of(wb.case("Cast", x, type_from=1, type_to=2), pack=8),
        "Cast fp32 to bf16": lambda: job_of(wb.case("Cast", x, type_from=1, type_to=4), pack=8),
        "Cast fp16 to fp32": lambda: job_of(wb.case("Cast", x, type_from=2, type_to=1), pack=8),
        "Packing 1 to 8": lambda: job_of(wb.case("Packing", x, out_elempack=8), pack=1),
        "Packing 8 to 1": lambda: job_of(wb.case("Packing", x, out_elempack=1), pack=8),
        "ReLU": lambda: job_of(wb.case("ReLU", x), pack=8),
        "BinaryOp add, pack 1": lambda: job_of(wb.case("BinaryOp", x, x), pack=1),
        "BinaryOp add": lambda: job_of(wb.case("BinaryOp", x, x), pack=8),
    }
    pocl = next((name for name in all_devices() if "Portable" in name), None)
    for work, make in jobs.items():
        job = make()
        moved = sum(each.nbytes for each in (*job.placement.inputs, *job.placement.outputs))
        with ExitStack() as stack:
            sides = {"numba": (on_numba(job), clocked(partial(np.copyto, target, x)))}
            if pocl:
                sides["PoCL"] = on_opencl_cpu(job, pocl, stack), device_copy(pocl, x, target)
            for name, pair in sides.items():
                ours, copying = best_in_turns(*pair, turns=3, repeats=2)
                yield f"{name} {work}", "a memory copy", ours, copying * moved / (2 * x.nbytes), 0.7


def comparisons() -> Iterator[Measurement]:
    expected = np.random.default_rng(0).standard_normal(1 << 24, np.float32)
    actual = expected * np.float32(1 + 1e-5)
    peer = clocked(lambda: np.testing.assert_allclose(actual, expected, 1e-3, 1e-3))
    sides = [clocked(partial(wb.compare, expected, actual, rule=rule)) for rule in RULES]
    theirs, *times = best_in_turns(peer, *sides, turns=3, repeats=3)
    for rule, ours in zip(RULES, times, strict=True):
        yield f"wb.compare of 2^24 floats, {rule}'s rule", "assert_allclose", ours, theirs, 15.0


def measurements() -> Iterator[Measurement]:
    """The work, its peer, our seconds, the peer's, and the peer's ÷ ours that is the aim."""
    yield from comparisons()
    yield from convolutions()
    yield from streams()


if __name__ == "__main__":
    for work, peer, ours, theirs, aim in measurements():
        print(
            f"{work}: {ours * 1e3:.3f} ms; {peer}: {theirs * 1e3:.3f} ms;"
            f" ratio {theirs / ours:.2f}, aim {aim:g}",
            flush=True,
        )
