"""Every reference against real ncnn in fp32, on sample cases and on random neighbours of them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.layers.ncnn_causes import cause_for
from workbench.layers.registry import records
from workbench.testcases.variations import varied

pytest.importorskip("ncnn")
LAYERS = [name for name, record in sorted(records().items()) if record.in_ncnn]


def assert_agrees(case, probe):
    reports = wb.sweep(case, "ncnn", pack=[1, 8], memory=None, probe=probe)
    for report in reports:
        # Added data is of the same layer and parameters, so a cause is looked for in the same way.
        assert not report.failed or cause_for(report.shown.case), report
    assert reports[0].verdict != "skip" or cause_for(case), reports[0]


@pytest.mark.parametrize("layer", LAYERS)
def test_samples_agree(layer):
    for case in wb.cases(layer):
        assert_agrees(case, probe=True)


@pytest.mark.parametrize("layer", LAYERS)
def test_random_parameters_agree(layer, full):
    @settings(max_examples=300 if full else 25, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(wb.cases(layer)), st.integers(0, 2**32))
    def agrees(case, seed):
        assert_agrees(varied(case, np.random.default_rng(seed)), probe=full)

    agrees()
