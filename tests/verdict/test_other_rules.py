"""wb.compare under MegEngine's rule and MNN's."""

import numpy as np
import pytest

import workbench as wb


def megengine_accepts(a, b):
    error = (a - b) / np.maximum(np.maximum(abs(a), abs(b)), 1)
    return max(abs(error).max(), abs(error).mean(), abs(error.mean())) <= 1e-3


def mnn_accepts(a, b):
    return abs(a - b).max() <= 0.05 * abs(a).max()


@pytest.mark.parametrize(
    ("rule", "accepts"), [("megengine", megengine_accepts), ("mnn", mnn_accepts)]
)
def test_the_verdict_is_that_harnesss(rule, accepts):
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(300):
        expected = rng.standard_normal(6) * 10 ** rng.uniform(-2, 2)
        actual = expected + rng.standard_normal(6) * 10 ** rng.uniform(-5, 0)
        verdict = wb.compare(expected, actual, rule=rule).verdict
        assert verdict == ("pass" if accepts(expected, actual) else "fail")
        verdicts.add(verdict)
    assert verdicts == {"pass", "fail"}


@pytest.mark.parametrize(
    ("rule", "expected", "inside", "outside"),
    [
        ("megengine", [0.0], [0.25], [0.26]),  # absolute below 1
        ("megengine", [300.0], [400.0], [401.0]),  # relative to the larger of the two
        ("mnn", [8.0, 0.0], [8.0, 2.0], [8.0, 2.01]),  # relative to the largest expected
    ],
)
def test_epsilon_sets_the_edge(rule, expected, inside, outside):
    assert wb.compare(expected, inside, rule=rule, epsilon=0.25).verdict == "pass"
    assert wb.compare(expected, outside, rule=rule, epsilon=0.25).verdict == "fail"


@pytest.mark.parametrize("rule", ["megengine", "mnn"])
def test_what_is_not_finite_must_match(rule):
    for odd in (np.nan, np.inf, -np.inf):
        assert wb.compare([1.0, 2.0], [1.0, odd], rule=rule).verdict == "fail"
        assert wb.compare([1.0, odd], [1.0, 2.0], rule=rule).verdict == "fail"
        assert wb.compare([1.0, odd], [1.0, odd], rule=rule).verdict == "pass"
        assert wb.compare([1.0, odd], [2.0, odd], rule=rule).verdict == "fail"


@pytest.mark.parametrize("rule", ["megengine", "mnn"])
def test_integers_do_not_wrap_and_shapes_must_match(rule):
    assert wb.compare(np.int8([127]), np.int8([-128]), rule=rule).verdict == "fail"
    assert wb.compare(np.ones((2, 3)), np.ones(6), rule=rule).findings[0].kind == "shape"
