"""What must hold of every layer's record."""

import itertools
import pickle

import numpy as np
import pytest

import workbench as wb
from tests.correct import assert_correct
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.testcases.data import GENERATORS


@pytest.mark.parametrize("layer", wb.layer_names())
def test_the_rounded_reference_is_never_a_fault(layer):
    """At fp16a it is a real float16 computation, summed in order."""
    variants = itertools.cycle(itertools.product(GENERATORS, FLOAT_PRECISIONS))
    cases = wb.cases(layer)
    for case in itertools.islice(itertools.cycle(cases), max(len(cases), 50)):
        data, precision = next(variants)
        report = wb.check(case.replace(data=data), "reference", pack=4, precision=precision)
        assert_correct(report)


@pytest.mark.parametrize("layer", wb.layer_names())
def test_a_case_survives_its_source_and_pickling(layer):
    for case in wb.cases(layer):
        for twin in (eval(case.source(), {"wb": wb, "np": np}), pickle.loads(pickle.dumps(case))):
            assert twin.params == case.params
            pairs = zip(
                (*twin.inputs, *twin.weights.values()),
                (*case.inputs, *case.weights.values()),
                strict=True,
            )
            for ours, theirs in pairs:
                np.testing.assert_array_equal(ours, theirs)
                assert not ours.flags.writeable
