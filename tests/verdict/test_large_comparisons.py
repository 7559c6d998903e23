"""wb.compare says the same of an array whichever way it is scanned, and needs little memory."""

import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import workbench as wb
from workbench.verdict import rules

ODD = np.float32([0, -0.0, 1e-45, 1e-38, 1e-3, 1, -1, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan])


def pairs(epsilon):
    """Odd values against each other, errors within a few ulps of each rule's edge, and ties."""
    rng = np.random.default_rng(0)
    for wanted in ODD:
        for got in ODD:
            expected, actual = np.ones((2, 3, 1500), np.float32)
            expected[1:, 777], actual[1:, 777] = wanted, got
            yield expected, actual
    for scale in (1e-42, 1e-3, 1, 1e3, 1e30):
        expected = (rng.standard_normal(5000) * scale).astype(np.float32)
        for edge in (1, expected, -expected, expected / (1 - epsilon), abs(expected).max()):
            near = (expected + epsilon * np.float64(edge)).astype(np.float32)
            for actual in (near, np.nextafter(near, expected), np.nextafter(near, np.inf)):
                yield expected, actual
    yield np.float32([4, 8] * 3000), np.float32([3, 6] * 3000)


@pytest.mark.parametrize("epsilon", [0, 1e-3, 0.25, 3])
@pytest.mark.parametrize("rule", rules.RULES)
def test_every_way_of_scanning_gives_one_report(rule, epsilon, monkeypatch):
    def texts():
        return [str(wb.compare(*pair, rule=rule, epsilon=epsilon)) for pair in pairs(epsilon)]

    whole = texts()
    assert {text[:4] for text in whole} == {"PASS", "FAIL"}
    monkeypatch.setattr(rules, "_CHUNK", 1300)
    assert texts() == whole
    monkeypatch.setattr(rules, "_LARGE", 0)
    assert texts() == whole


@pytest.mark.parametrize("rule", rules.RULES)
@pytest.mark.parametrize("kind", ["float32", "float64", "transposed"])
def test_a_large_failure_takes_little_memory(rule, kind):
    expected = np.ones((2048, 2048), kind.replace("transposed", "float32"))
    actual = expected * 2
    actual[5, 9] = np.nan
    if kind == "transposed":
        actual = actual.T.copy().T
    if kind == "float32":
        wb.compare(expected, actual)  # loads the compiled scan
    tracemalloc.start()
    report = wb.compare(expected, actual, rule=rule)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "4,194,304 of 4,194,304 elements differ. Worst at h=5 w=9" in str(report)
    assert peak < expected.nbytes / 10


def test_the_budget_is_there_when_asked_for(tmp_path):
    wb.save(wb.compare([8.0, 0.0], [8.0, 3.0], rule="mnn", epsilon=0.25), tmp_path / "saved")
    fresh = wb.compare([8.0, 0.0], [8.0, 3.0], rule="mnn", epsilon=0.25)
    for report in (wb.load(tmp_path / "saved"), pickle.loads(pickle.dumps(fresh)), fresh):
        assert report.budget[0].tolist() == report.limit[0].tolist() == [2, 2]
        assert report.worst == 1.5


def test_a_small_comparison_does_not_load_numba():
    code = "import sys, workbench as wb; wb.compare([1.], [2.]); sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
