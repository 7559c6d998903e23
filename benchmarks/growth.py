"""Time and peak memory at the usual size and at ten times that."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks import real_sizes
from benchmarks.timing import best_of


def tensor(scale):
    case = wb.case("Convolution", (32, 56 * scale, 56), num_output=32, kernel_w=3, pad_left=1)
    return lambda: wb.check(case, pack=8)


def own_reference(function, *shapes):
    arrays = real_sizes.normals(*shapes)
    return lambda: wb.assert_matches(function, function, *arrays, isolate=False)


def softmax(scale):
    return own_reference(real_sizes.softmax, (32 * scale, 50257))


def product(scale):
    return own_reference(real_sizes.product, (2048 * scale, 3072), (3072, 2048))


def sweep(scale):
    cases = [wb.case("Softmax", (16, 9, 7), seed=seed) for seed in range(20 * scale)]
    here = wb.backend(lambda case, options: wb.run(case, **vars(options)), isolate=False)
    return lambda: wb.sweep(cases, here, pack=[1, 8])


def model(scale):
    depth = 10 * scale
    lines = [f"Convolution c{i} 1 1 b{i} b{i + 1} 0=16 1=3 4=1 6=2304 9=4" for i in range(depth)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "deep.param"
        path.write_text(
            "\n".join(["7767517", f"{depth + 1} {depth + 1}", "Input in 0 1 b0", *lines])
        )
        loaded = wb.load_model(path, seed=0)
    x = np.random.default_rng(0).normal(size=(16, 96, 96))
    return lambda: wb.trace(loaded, {"b0": x}, precision="bf16s")


def peak(work):
    tracemalloc.start()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most


def main():
    print("\n| Ten times the | Time | Peak memory |\n|---|---|---|")
    for name, make in (
        ("rows of a convolution", tensor),
        ("rows of the softmax", softmax),
        ("rows of the product", product),
        ("cases of a sweep", sweep),
        ("layers of a trace", model),
    ):
        small, large = make(1), make(10)
        (time_1, time_10), (peak_1, peak_10) = best_of(3, small, large), map(peak, (small, large))
        print(
            f"| {name} | × {time_10 / time_1:.1f} | × {peak_10 / peak_1:.1f} ({peak_10 / 2**20:.0f} MiB) |"
        )
