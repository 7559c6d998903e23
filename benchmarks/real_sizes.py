"""A whole default check at a language model's sizes, beside the test that people write today."""

from importlib import import_module
from importlib.util import find_spec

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


def passes(report):
    assert report.verdict == "pass", report


def on_the_cpu(name, function, arrays):
    """The kernel is the reference itself, in float32."""
    case, outputs = wb.case(function, *arrays), function(*arrays)

    def compared(actual):
        expected = function(*(x.astype(np.float64) for x in arrays))
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)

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


def on_the_gpu():
    import torch

    def attention(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    for name, function, shapes in (
        ("Softmax 32 × 50,257", lambda x: x.softmax(-1), [(32, 50257)]),
        ("Product 4096³", product, [(4096, 4096)] * 2),
        ("Causal attention 8 × 2048 × 128", attention, [(1, 8, 2048, 128)] * 3),
    ):
        tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
        yield from beside_a_second(name, function, tensors)


def beside_a_second(name, function, tensors):
    import torch

    def peer():
        expected = function(*(x.double() for x in tensors))
        torch.testing.assert_close(function(*tensors).double(), expected, rtol=0.1, atol=0.1)

    case = wb.case(function, *tensors)
    theirs, checked, asserted = best_of(
        3,
        peer,
        lambda: passes(wb.check(case, function)),
        lambda: passes(wb.assert_matches(function, function, *tensors)),
    )
    for call, ours in (("wb.check", checked), ("wb.assert_matches", asserted)):
        yield f"GPU, {name}: {call}", "the kernel, float64 and assert_close", ours, theirs, theirs


def measurements():
    yield from on_the_cpu("Softmax 32 × 50,257", softmax, normals((32, 50257)))
    yield from on_the_cpu(
        "Product 2048 × 3072 × 2048", product, normals((2048, 3072), (3072, 2048))
    )
    if find_spec("torch") and import_module("torch").cuda.is_available():
        yield from on_the_gpu()
