"""A warm sweep, and an edited OpenCL cell."""

import itertools
import uuid

import ml_dtypes
import ncnn
import numpy as np

import workbench as wb
from benchmarks.timing import best_of
from workbench.backends.base import Job
from workbench.backends.builtin.opencl import launch_arguments, program
from workbench.backends.builtin.planning import plan
from workbench.backends.builtin.run import Run
from workbench.backends.devices.opencl_device import find_device
from workbench.backends.devices.opencl_driver import pyopencl
from workbench.testcases.placement import place, rounded

PRECISIONS = ("fp32", "fp16s", "fp16a", "bf16s")
STORAGE = {
    "fp32": np.float32,
    "fp16s": np.float16,
    "fp16a": np.float16,
    "bf16s": ml_dtypes.bfloat16,
}
CHANNELS = [
    (1, 1),
    (4, 13),
    (13, 4),
    (12, 12),
    (8, 12),
    (8, 13),
    (13, 8),
    (12, 16),
    (15, 15),
    (16, 24),
]


def small_convolutions():
    sizes, kernels = ((9, 7), (18, 17), (25, 33)), itertools.product((1, 2, 3, 4, 5, 7), (1, 2))
    return [
        wb.case(
            "Convolution",
            (c, *size),
            num_output=out,
            kernel_w=k,
            stride_w=stride,
            pad_left=k // 2,
            bias_term=1,
        )
        for size, (c, out), (k, stride) in itertools.product(sizes, CHANNELS, kernels)
    ]


def bare_cell(case, pack, precision):
    """What one writes without the workbench: run ncnn, compute in float64, assert_allclose."""
    p = case.params
    x, w, b = (
        a.astype(STORAGE[precision]).astype(np.float32)
        for a in (*case.inputs, *case.weights.values())
    )
    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_packing_layout = 1, pack > 1
    net.opt.use_fp16_storage, net.opt.use_bf16_storage = (
        precision.startswith("fp16"),
        precision == "bf16s",
    )
    net.opt.use_fp16_arithmetic = precision == "fp16a"
    params = f"0={p.num_output} 1={p.kernel_w} 3={p.stride_w} 4={p.pad_left} 5=1 6={w.size}"
    net.load_param_mem(f"7767517\n2 2\nInput a 0 1 a\nConvolution b 1 1 a b {params}\n")
    weights = bytes(4) + w.tobytes() + b.tobytes()
    net.load_model_mem(weights)
    extractor = net.create_extractor()
    extractor.input("a", ncnn.Mat(x).clone())
    actual = np.array(extractor.extract("b")[1])
    padded = np.pad(x.astype(np.float64), [(0, 0), *[(p.pad_left,) * 2] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (1, 2))[
        :, :: p.stride_w, :: p.stride_w
    ]
    expected = (
        np.tensordot(w.astype(np.float64), windows, ((1, 2, 3), (0, 3, 4))) + b[:, None, None]
    )
    epsilon = {"fp32": 1e-3, "fp16a": 1.0}.get(precision, 0.1)
    np.testing.assert_allclose(actual, expected, rtol=epsilon, atol=epsilon)


def warm_sweep(probe):
    cases = small_convolutions()

    def ours():
        sweep = wb.sweep(cases, "numba", pack=[1, 8], precision=PRECISIONS, probe=probe)
        assert not sweep.problem()

    def bare():
        for cell in itertools.product(cases, (1, 8), PRECISIONS):
            bare_cell(*cell)

    ours()
    work = f"Warm sweep of {len(cases)} convolutions × 2 packs × 4 precisions, {probe=}"
    return work, "a bare loop: ncnn, numpy, assert_allclose", *best_of(2, ours, bare), 0.5


def edited_cell(packs, precisions, target):
    case = wb.case("Convolution", (16, 9, 7), num_output=32, kernel_w=3, pad_left=1, bias_term=1)
    cl, device = pyopencl(), find_device(None)

    def edited():
        """A change that no cache has seen, and that the compiler cannot drop."""
        return wb.kernel_source(case).replace(
            "vec total =", f"if (p.group == {uuid.uuid4().int % 10**9 + 2}) return;\nvec total ="
        )

    def ours():
        assert not wb.sweep(
            case, wb.opencl_kernel(edited()), pack=packs, precision=precisions
        ).problem()

    def prepared(pack, precision):
        options = wb.Options(pack=pack, precision=precision)
        placement = place(case, options)
        run = Run(Job(rounded(case, placement), options, placement))
        plan(run)
        return run

    runs = [prepared(*cell) for cell in itertools.product(packs, precisions)]

    def bare():
        source = edited()
        for run in runs:
            (launch,) = run.launches
            kernel = (
                cl.Program(device.context, program(launch, run.job, source)).build("-w").convolution
            )
            memory = {
                b: cl.Buffer(device.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=b.data)
                for b in run.buffers
            }
            kernel(device.queue, launch.work, None, *launch_arguments(launch, memory)).wait()

    work = f"Edited OpenCL cell, to {len(runs)} verdict(s)"
    return (
        work,
        f"{len(runs)} bare pyopencl build(s) and launch(es)",
        *best_of(3, ours, bare),
        target,
    )


def measurements():
    yield warm_sweep(probe=False)
    yield warm_sweep(probe=True)
    yield edited_cell([8], ["fp32"], 1 / 1.5)
    yield edited_cell([1, 4, 8, 16], PRECISIONS, 1.0)
