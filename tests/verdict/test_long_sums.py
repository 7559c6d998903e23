"""One lost term shows in a sum of many, though the result is a single number."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb

TERMS = {
    "plain": lambda x, y: x,
    "product": lambda x, y: x * y,
    "squared difference": lambda x, y: (x - y) ** 2,
    "distance": lambda x, y: abs(x - y),
    "rectified": lambda x, y: np.maximum(x, 0),
    "hinge": lambda x, y: np.maximum(1 - x * y, 0),
    "divergence": lambda x, y: np.exp(y) * (y - x),
}


def checked(name, length, dtype, lost=slice(0), total=np.sum):
    term = TERMS[name]

    def kernel(x, y):
        terms = term(x.astype(np.float32), y.astype(np.float32))
        terms[lost] = 0
        return np.asarray(total(terms) / np.float32(length), dtype)

    arrays = np.random.default_rng(0).standard_normal((2, length)).astype(dtype)
    case = wb.case(lambda x, y: term(x, y).mean(), *arrays)
    return wb.check(case, wb.backend(kernel, isolate=False, contiguous=True), memory=None)


def assert_names(report, words):
    assert (report.verdict, report.findings[0].kind) == ("fail", "term"), report
    assert words in report.findings[0].message


@pytest.mark.parametrize("name", TERMS)
def test_a_loss_that_skips_its_last_element_fails_in_bfloat16(name):
    assert checked(name, 3000, ml_dtypes.bfloat16).verdict == "pass"
    assert_names(checked(name, 3000, ml_dtypes.bfloat16, -1), "axis0=2999 is dropped")


@pytest.mark.parametrize("name", TERMS)
def test_a_lost_middle_term_does_not_pass_for_a_weaker_arithmetic(name):
    assert_names(checked(name, 20000, np.float32, 6666), "axis0=6666 is dropped")


@pytest.mark.parametrize("name", TERMS)
def test_the_noise_of_one_long_loop_is_no_lost_term(name):
    report = checked(name, 40000, np.float32, total=lambda terms: np.cumsum(terms)[-1])
    assert report.verdict == "pass", report


def test_probes_reach_every_term_of_a_sum_that_narrow_ones_would_not():
    assert_names(checked("plain", 600_000, np.float32, 300_007), "axis0=300007 is dropped")


@pytest.mark.parametrize("length", range(3000, 3012))
def test_two_lost_terms_do_not_cancel(length):
    assert checked("plain", length, ml_dtypes.bfloat16, slice(-2, None)).failed


def test_a_lost_block_is_narrowed_to_a_term():
    assert_names(checked("plain", 8192, ml_dtypes.bfloat16, slice(1024, 1040)), "is dropped")


def test_terms_that_no_probe_reached_are_among_the_survivors():
    short, long = (checked("distance", n, ml_dtypes.bfloat16).survivors for n in (100, 20000))
    assert not any("dropped" in each for each in short)
    assert any("the term at axis0=10000 is dropped" in each for each in long)


def test_a_loss_that_skips_its_last_row_fails():
    def losses(x):
        return np.log(np.exp(x - x.max(-1, keepdims=True)).sum(-1)) + x.max(-1) - x.min(-1)

    x = np.random.default_rng(0).standard_normal((3000, 8), np.float32)
    case = wb.case(lambda x: losses(x).mean(), x)
    kernels = (lambda x, n=n: losses(x)[:n].sum() / np.float32(3000) for n in (3000, 2999))
    whole, short = (wb.check(case, wb.backend(each, isolate=False)) for each in kernels)
    assert whole.verdict == "pass", whole
    assert_names(short, "2999 is dropped")


def attention(q, k, v, in_total=slice(None), in_product=slice(None)):
    scores = q @ k.T / 4
    e = np.exp(scores - scores.max(-1, keepdims=True))
    return e[:, in_product] / e[:, in_total].sum(-1, keepdims=True) @ v[in_product]


ALL, SHORT, HOLED = slice(None), slice(-1), np.arange(3000) != 1001


@pytest.mark.parametrize(
    ("dtype", "in_total", "in_product", "verdict"),
    [
        *[(dtype, ALL, ALL, "pass") for dtype in (np.float16, ml_dtypes.bfloat16)],
        *[(dtype, SHORT, SHORT, "fail") for dtype in (np.float16, ml_dtypes.bfloat16)],
        *[(dtype, SHORT, ALL, "fail") for dtype in (np.float16, ml_dtypes.bfloat16)],
        (np.float16, ALL, SHORT, "fail"),
        (np.float16, HOLED, HOLED, "fail"),
    ],
)
def test_attention_that_loses_one_key_of_thousands_fails(dtype, in_total, in_product, verdict):
    def kernel(*arrays):
        wide = (x.astype(np.float32) for x in arrays)
        return attention(*wide, in_total, in_product).astype(dtype)

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((n, 16)).astype(dtype) for n in (1, 3000, 3000)]
    case = wb.case(lambda q, k, v: attention(q, k, v), *arrays)
    report = wb.check(case, wb.backend(kernel, isolate=False, contiguous=True), memory=None)
    assert report.verdict == verdict, report


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("first", "words"), [(404, None), (403, "one element too many"), (405, "=404 is")]
)
def test_a_long_window_that_is_off_by_one_fails_and_its_edge_is_named(dtype, first, words):
    def windowed(q, k, v, first):
        scores = np.where(np.arange(4500) >= first, q @ k.T / 4, -np.inf)
        e = np.exp(scores - scores.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True) @ v

    def kernel(*arrays):
        return windowed(*(x.astype(np.float32) for x in arrays), first).astype(dtype)

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((n, 16)).astype(dtype) for n in (1, 4500, 4500)]
    case = wb.case(lambda q, k, v: windowed(q, k, v, 404), *arrays)
    report = wb.check(case, wb.backend(kernel, isolate=False, contiguous=True), memory=None)
    if words is None:
        assert report.verdict == "pass", report
    else:
        assert_names(report, words)


@pytest.mark.parametrize(
    ("scores", "lost"),
    [
        (lambda q, k, b: q @ k.T + b, 333),
        (lambda q, k, b: (q / 4) @ k.T, 999),
        (lambda q, k, b: (0.25 * q) @ k.T, 999),
    ],
)
def test_a_denominator_that_loses_a_score_fails_however_the_scores_are_written(scores, lost):
    def weights(q, k, b, kept=ALL):
        s = scores(q, k, b)
        e = np.exp(s - s.max(-1, keepdims=True))
        return e / e[:, kept].sum(-1, keepdims=True)

    def kernel(*arrays):
        wide = (x.astype(np.float32) for x in arrays)
        return weights(*wide, np.arange(1000) != lost).astype(ml_dtypes.bfloat16)

    rng, shapes = np.random.default_rng(0), ((2, 16), (1000, 16), (1000,))
    arrays = [(rng.standard_normal(shape) / 4).astype(ml_dtypes.bfloat16) for shape in shapes]
    case = wb.case(lambda q, k, b: weights(q, k, b), *arrays)
    assert_names(wb.check(case, wb.backend(kernel, isolate=False)), f"axis1={lost} is dropped")
