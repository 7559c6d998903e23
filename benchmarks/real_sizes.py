"""A whole default check at a language model's sizes, beside the test that people write today."""

import numpy as np

import workbench as wb
from benchmarks.timing import best_of


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def product(a, b):
    return a @ b


def normals(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def on_the_cpu(name, function, arrays):
    """The kernel is the reference itself, in float32."""
    case, outputs = wb.case(function, *arrays), function(*arrays)

    def compared(actual):
        expected = function(*(x.astype(np.float64) for x in arrays))
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)

    def passes(report):
        assert report.verdict == "pass", report

    times = best_of(
        4,
        lambda: compared(function(*arrays)),
        lambda: passes(wb.check(case, function)),
        lambda: passes(wb.assert_matches(function, function, *arrays)),
        lambda: compared(outputs),
        lambda: passes(wb.judge(case, outputs)),
    )
    peer = "the kernel, float64 and assert_allclose"
    yield f"{name}: wb.check", peer, times[1], times[0], 0.1
    yield f"{name}: wb.assert_matches", peer, times[2], times[0], 0.1
    yield f"{name}: wb.judge", "float64 and assert_allclose", times[4], times[3], 1 / 3


def measurements():
    yield from on_the_cpu("Softmax 32 × 50,257", softmax, normals((32, 50257)))
    yield from on_the_cpu(
        "Product 2048 × 3072 × 2048", product, normals((2048, 3072), (3072, 2048))
    )
