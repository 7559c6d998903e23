"""The built-in OpenCL kernels beside cuDNN, cuBLAS and a memory copy, on an NVIDIA GPU.

Both sides are timed on the device, warm, and the best of several runs counts.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import workbench as wb
from workbench.backends.base import Job
from workbench.backends.builtin.opencl import OpenCL
from workbench.backends.builtin.planning import plan
from workbench.backends.builtin.run import Run
from workbench.backends.devices.opencl_device import find_device
from workbench.errors import Unsupported
from workbench.testcases.case import Case
from workbench.testcases.placement import place

REPEATS = 30
TENSOR = (256, 512, 512)  # several times the size of the GPU's cache
STREAMS: list[tuple[str, str, int, dict[str, Any], dict[str, Any]]] = [
    # The work, its layer, its number of inputs, its parameters and its options.
    ("Cast fp32 to fp16", "Cast", 1, {"type_from": 1, "type_to": 2}, {}),
    ("Cast fp16 to fp32", "Cast", 1, {"type_from": 2, "type_to": 1}, {}),
    ("Cast fp32 to bf16", "Cast", 1, {"type_from": 1, "type_to": 4}, {}),
    ("Packing 1 to 4, fp32", "Packing", 1, {"out_elempack": 4}, {"pack": 1}),
    ("Packing 4 to 1, fp32", "Packing", 1, {"out_elempack": 1}, {"pack": 4}),
    ("Packing 1 to 8, fp16s", "Packing", 1, {"out_elempack": 8}, {"precision": "fp16s"}),
    ("ReLU, fp32", "ReLU", 1, {}, {}),
    ("ReLU, pack 8, fp16s", "ReLU", 1, {}, {"pack": 8, "precision": "fp16s"}),
    ("BinaryOp add, pack 4, fp32", "BinaryOp", 2, {}, {"pack": 4}),
]


def our_run(case: Case, device_name: str, **options: Any) -> tuple[float, int]:
    """The seconds of the launches that `wb.check` makes, and the bytes of inputs and outputs."""
    backend, device = OpenCL(device=device_name), find_device(device_name)
    parsed = wb.Options(**options)
    job = Job(case, parsed, place(case, parsed))
    run = Run(job, target=device.target)
    plan(run)
    with device.holding(run.buffers) as memory:
        seconds = min(
            sum(backend.launch(device, launch, memory, job) for launch in run.launches)
            for _ in range(REPEATS)
        )
    return seconds, sum(buffer.layout.nbytes for buffer in (*run.inputs, *run.outputs))


def peer_seconds(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> float:
    """Calls are queued back to back, so that Python's own time is not counted."""
    import torch

    function(*arguments, **keywords)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    events[0].record()
    for event in events[1:]:
        function(*arguments, **keywords)
        event.record()
    torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1000


def measurements() -> Iterator[tuple[str, str, float, float, float]]:
    """The work, its peer, our seconds, the peer's, and the ratio of the peer's to ours to reach."""
    try:
        import torch

        if not torch.cuda.is_available():
            raise Unsupported("PyTorch finds no NVIDIA GPU")
        name = torch.cuda.get_device_name()
        print(find_device(name).name, file=sys.stderr)
    except (ImportError, Unsupported) as error:
        print(f"The GPU benchmarks are left out: {error}.", file=sys.stderr)
        return
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True  # it tries its algorithms, and keeps the fastest

    def on_gpu(*arrays: Any) -> list[Any]:
        return [torch.tensor(array, device="cuda") for array in arrays]

    case = wb.case("Convolution", (256, 128, 128), num_output=256, kernel_w=3, pad_left=1)
    x, weights = on_gpu(case.inputs[0][None], case.weights["weight_data"])
    peer = peer_seconds(torch.nn.functional.conv2d, x, weights, padding=1)
    work = "OpenCL 3×3 convolution, 256 to 256 channels at 128×128, fp32"
    yield work, "cuDNN, TF32 off", our_run(case, name)[0], peer, 0.4

    case = wb.case("MatMul", (4096, 4096), (4096, 4096))
    peer = peer_seconds(torch.matmul, *on_gpu(*case.inputs))
    yield "OpenCL 4096² MatMul, fp32", "cuBLAS, TF32 off", our_run(case, name)[0], peer, 0.4

    for work, layer, inputs, params, options in STREAMS:
        seconds, moved = our_run(wb.case(layer, *[TENSOR] * inputs, **params), name, **options)
        source = torch.rand(moved // 8, device="cuda")
        peer = peer_seconds(torch.empty_like(source).copy_, source)
        yield f"OpenCL {work}", "a copy of as many bytes on the GPU", seconds, peer, 0.85


if __name__ == "__main__":
    for work, peer, ours, theirs, target in measurements():
        print(
            f"{work}: {ours * 1e3:.3f} ms; {peer}: {theirs * 1e3:.3f} ms;"
            f" {theirs / ours:.0%} (target {target:.0%})"
        )
