"""numpy references as people write them are recorded step by step, and judge rightly."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import workbench as wb

RNG = np.random.default_rng(0)
X, W, V = (6, 20), (20, 9), (20,)
IDS = RNG.integers(0, 6, 11)
KEEP = RNG.random(X) < 0.7


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def in_place(x, v):
    y = x.copy()
    y *= v
    y[:, ::2] += 1
    y[0] = -y[1]
    y[y < -0.5] = 0.25
    np.tanh(y, out=y)
    return y


def loops(x, w):
    y = np.zeros((len(x), w.shape[1]), x.dtype)
    for i, row in enumerate(x):
        for j in range(w.shape[1]):
            y[i, j] = np.dot(row, w[:, j])
    return y


def rope(x, positions):
    half = x.shape[-1] // 2
    angles = np.outer(positions.astype(x.dtype), 10000 ** (-np.arange(half, dtype=x.dtype) / half))
    a, b = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([a * cos - b * sin, a * sin + b * cos], -1).reshape(x.shape)


def pooled(x):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, "edge"), (3, 3))
    return windows[::2, ::2].max((-1, -2))


def converted(x, w):
    x, w = np.asarray(x), np.array(w, dtype=np.float32)
    return np.ascontiguousarray(x.astype(np.float32) @ w)


REFERENCES = {
    "softmax": (softmax, X),
    "layer norm": (
        lambda x, v: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1, ddof=1) + 1e-5)[:, None] * v,
        X,
        V,
    ),
    "einsum": (lambda a, b, v: np.einsum("...ik,kj,k->j...i", a, b, v), (2, *X), W, V),
    "implicit einsum": (lambda a, b: np.einsum("ik,kj", a, b), X, W),
    "tensordot": (lambda a, b: np.tensordot(a, b, axes=([1], [0])).T, X, W),
    "vectors": (lambda x, v: (x @ v, v @ x.T, np.inner(v, v), np.linalg.norm(x, axis=1)), X, V),
    "gather": (lambda x, ids: np.take_along_axis(x[ids], ids[:, None], 1) + x[ids, 0:1], X, IDS),
    "mask": (lambda x, keep: softmax(np.where(keep, x, -np.inf)), X, KEEP),
    "triangle": (lambda x: np.tril(x, 2).sum(0) + np.triu(x).cumsum(1), X),
    "in place": (in_place, X, V),
    "loops": (loops, (3, 20), (20, 4)),
    "rope": (rope, X, np.array([0, 1, 50, 3000, 9000, 16000], np.int32)),
    "windows": (pooled, X),
    "conversions": (converted, X, W),
    "scipy's ufuncs": (
        lambda x: x * (1 + scipy.special.erf(x / 2**0.5)) * scipy.special.expit(x),
        X,
    ),
    "clamps": (lambda x: np.clip(x, -0.5, None) ** 3 + np.abs(x).clip(max=1) - np.arctan(x), X),
    "ufunc methods": (
        lambda x, v: np.add.reduce(np.multiply.outer(v, v)) + np.maximum.reduce(x),
        X,
        V,
    ),
    "rank 6": (
        lambda x: np.concatenate([x.sum((1, 4)), np.roll(x, 1, 0).prod((1, 4))]),
        (2, 3, 2, 1, 3, 5),
    ),
    "a dict": (lambda x: {"mean": x.mean(), "rest": [np.flip(x, 0).T.ravel()]}, X),
}


def here(function):
    return wb.backend(function, isolate=False)


def stored_as(dtype, function, gain=1.0):
    def kernel(*args):
        wide = [x.astype(np.float32) if "float" in x.dtype.name else x for x in args]
        results = function(*wide)
        results = [results["mean"], *results["rest"]] if isinstance(results, dict) else results
        results = results if isinstance(results, tuple | list) else [results]
        return [np.asarray(y * gain).astype(dtype) for y in results]

    return here(kernel)


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", pytest.param("float16", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("name", REFERENCES)
def test_a_right_kernel_passes_and_a_gain_fails(name, dtype):
    function, *sources = REFERENCES[name]
    case = wb.case(function, *(wb.tensor(s, dtype) if isinstance(s, tuple) else s for s in sources))
    assert not case.recording.notes
    report = wb.check(case, stored_as(dtype, function))
    assert report.verdict == "pass", report
    gain = 1.001 if dtype == "float32" else 1.1
    assert wb.check(case, stored_as(dtype, function, gain)).verdict == "fail"


def branches(x):
    if x.max() > 10:
        x = x / x.max()
    return np.tanh(x)


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda x: np.sort(x * 3, axis=1) + 1, "no rule for sort at test_numpy.py"),
        (lambda x: x[x > 0].sum() * x, "no rule for getitem"),
        (lambda x: np.take_along_axis(x, x.argmax(1)[:, None], 1) * 3, "no rule for argmax"),
        (branches, r"branches on its data at test_numpy.py:\d+ `x.max\(\) > 10`"),
        (lambda x: x / float(np.abs(x).max()), "`float` at test_numpy.py"),
        (lambda x: scipy.special.softmax(x, axis=1), "not recorded step by step"),
        (lambda x: np.fft.irfft(np.fft.rfft(x) * 0.5), "complex numbers"),
    ],
)
def test_what_has_no_rule_still_gets_a_verdict_and_a_note(function, note):
    case = wb.case(function, X)
    report = wb.check(case, stored_as("float32", function))
    assert report.verdict == "pass", report
    with pytest.raises(AssertionError, match=note):
        wb.assert_matches(stored_as("float32", function, 1.001), function, X, strict=True)


def test_the_program_gives_the_references_own_values():
    x, v = RNG.standard_normal(X), RNG.standard_normal(V)
    report = wb.judge(wb.case(in_place, x, v), in_place(x, v))
    np.testing.assert_allclose(report.expected[0], in_place(x, v), rtol=1e-14)


def test_numpy_is_as_it_was_after_a_reference_raises():
    zeros = np.zeros
    with pytest.raises(wb.WorkbenchError, match="lambda: reference raised ValueError"):
        wb.case(lambda x: x + np.zeros(3), X)
    assert np.zeros is zeros


def test_integers_keep_their_types_and_their_sums_are_exact():
    def reference(a, b, zero):
        return (a.astype(np.int32) - zero) @ b.astype(np.int32)

    def kernel(a, b, zero):
        assert (a.dtype, b.dtype) == (np.uint8, np.int8)
        return reference(a, b, zero)

    tensors = wb.tensor((5, 70), "uint8"), wb.tensor((70, 6), "int8")
    assert wb.assert_matches(here(kernel), reference, *tensors, zero=128).verdict == "pass"
    with pytest.raises(AssertionError, match="term at axis1=69 is dropped"):
        wb.assert_matches(
            here(lambda a, b, zero: kernel(a[:, :-1], b[:-1], zero)), reference, *tensors, 128
        )


def test_a_cast_in_the_reference_may_be_left_out_but_not_done_badly():
    def reference(x, w):
        return x.astype(ml_dtypes.bfloat16).astype(np.float32) @ w

    case = wb.case(reference, X, W)
    assert wb.check(case, here(reference)).verdict == "pass"
    assert wb.check(case, here(np.matmul)).verdict == "pass"
    coarse = here(lambda x, w: x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) @ w)
    assert wb.check(case, coarse).verdict == "fail"


def test_a_last_cast_is_the_outputs_type():
    case = wb.case(lambda x: (x * 3).astype(np.float16), X)
    assert wb.check(case, here(lambda x: (x * 3).astype(np.float16))).verdict == "pass"
    cut = wb.check(case, here(lambda x: wb.round_to(x * 3, "float16", "truncate")))
    assert cut.verdict == "warn" and "truncating" in cut.findings[0].message


def test_a_named_operator_keeps_integer_positions_beside_floats():
    x, positions = RNG.standard_normal(X).astype(np.float16), np.arange(9001, 9007, dtype=np.int32)
    case = wb.case("rope", x, positions, reference=rope)

    def kernel(case, options):
        assert case.inputs[1].dtype == np.int32
        return rope(case.inputs[0].astype(np.float32), case.inputs[1]).astype(np.float16)

    assert wb.check(case, here(kernel)).verdict == "pass"


def test_eps_outside_the_root_is_named_and_not_blamed_on_a_size():
    def kernel(x):
        return x / (np.sqrt((x * x).mean(-1, keepdims=True)) + np.float32(1e-5))

    def reference(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    case = wb.case(reference, wb.tensor("B N"), sizes={"B": 5, "N": 256})
    report = wb.check(case, wb.backend(kernel, isolate=False))
    assert "formula: eps is added after the square root" in str(report), report
    assert "multiple" not in str(report)
