"""A row whose scores are all -inf: attention gives it no shares, and Softmax gives NaN."""

import numpy as np
import pytest

import workbench as wb

each_setting = pytest.mark.parametrize(
    "options", [{"pack": 1, "precision": "fp32"}, {"pack": 8, "precision": "fp16a"}], ids=str
)


def with_and_without_row(case, row, kernels, options):
    """The outputs under a mask that hides the first key, and under one that also hides a row."""
    *others, mask = case.inputs
    partial = mask.copy()
    partial[:, 0] = -np.inf
    whole = partial.copy()
    whole[row] = -np.inf
    return (
        wb.run(case.replace(inputs=[*others, m]), kernels, **options)[0] for m in (partial, whole)
    )


@each_setting
def test_sdpa_gives_a_masked_row_zeros(kernels, options):
    case = wb.case("SDPA", (8, 3, 17), (2, 9, 17), (2, 9, 4), (3, 9), attn_mask=1)
    expected, actual = with_and_without_row(case, 1, kernels, options)
    assert np.isfinite(expected).all() and expected[:, 1].all()
    expected[:, 1] = 0
    np.testing.assert_array_equal(actual, expected)


@each_setting
def test_multi_head_attention_gives_a_masked_row_its_bias(kernels, options):
    shapes = (8, 5), (13, 9), (8, 13)
    case = wb.case("MultiHeadAttention", *shapes, embed_dim=16, num_heads=4, attn_mask=1)
    expected, actual = with_and_without_row(case, 2, kernels, options)
    assert np.isfinite(expected).all()
    expected[2] = case.weights["out_bias_data"].astype(
        "float16" if options["precision"] == "fp16a" else "float32"
    )
    np.testing.assert_array_equal(actual, expected)


@each_setting
def test_softmax_gives_a_masked_row_nan(kernels, options):
    x = np.zeros((8, 5), np.float32)
    x[3] = -np.inf
    (y,) = wb.run(wb.case("Softmax", x, axis=1), kernels, **options)
    np.testing.assert_array_equal(np.isnan(y), np.isinf(x))
