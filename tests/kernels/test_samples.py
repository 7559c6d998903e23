"""Every built-in kernel on its layer's sample cases."""

import itertools

import pytest

import workbench as wb
from tests.correct import assert_correct
from workbench.numerics.formats import ROUNDINGS
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.options import PACKS
from workbench.testcases.data import GENERATORS

MATRIX = list(itertools.product(PACKS, FLOAT_PRECISIONS))
# Each layer meets every pack and every precision; test_options.py crosses the two.
PAIRS = [(16, "fp32"), (1, "fp16s"), (8, "fp16a"), (4, "bf16s"), (8, "fp16p")]


@pytest.mark.parametrize("layer", wb.layer_names())
def test_samples_pass(layer, kernels, full):
    cases = wb.cases(layer)
    cells = itertools.islice(
        zip(itertools.cycle(cases), itertools.cycle(PAIRS)), max(len(cases), len(PAIRS))
    )
    for case, (pack, precision) in itertools.product(cases, MATRIX) if full else cells:
        assert_correct(wb.check(case, kernels, pack=pack, precision=precision))


@pytest.mark.parametrize("layer", wb.layer_names())
def test_every_generator_passes(layer, kernels, full):
    cells = list(zip(wb.cases(layer), itertools.cycle(PAIRS)))
    for (case, (pack, precision)), data in itertools.product(
        cells[: None if full else 5], GENERATORS
    ):
        assert_correct(wb.check(case.replace(data=data), kernels, pack=pack, precision=precision))


@pytest.mark.full
@pytest.mark.parametrize("layer", wb.layer_names())
def test_every_other_option_passes(layer, kernels):
    others = [
        {"pad_channels": True},
        {"shape_hint": True},
        {"pack_inputs": False},
        {"cast_inputs": False},
        *({"rounding": rounding} for rounding in ROUNDINGS),
        *([{"threads": 2}] if kernels == "numba" else []),
    ]
    for case, options in itertools.product(wb.cases(layer), others):
        assert_correct(wb.check(case, kernels, pack=8, precision="fp16s", **options))
