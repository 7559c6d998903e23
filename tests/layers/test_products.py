"""Matrix products and attention: small faults fail, and the int8 forms follow the float ones."""

import numpy as np
import pytest

import workbench as wb
from tests.correct import assert_correct
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.testcases.data import GENERATORS

SDPA = wb.case("SDPA", (4, 6, 32), (2, 40, 32), (2, 40, 8), (6, 40), attn_mask=1)
MULTI_HEAD = wb.case("MultiHeadAttention", (8, 64), (24, 48), (24, 48), embed_dim=64, num_heads=4)
# A case, and the part of an input or a weight that a faulty kernel leaves out.
OMISSIONS = {
    "InnerProduct": (wb.case("InnerProduct", (1024,), num_output=16), 0, np.s_[-1]),
    "Gemm term": (wb.case("Gemm", (8, 700), (700, 8), (8,), alpha=0.3), 1, np.s_[-1]),
    "Gemm C": (wb.case("Gemm", (8, 700), (700, 8), (8,), beta=0.1), 2, np.s_[-1]),
    "MatMul": (wb.case("MatMul", (4, 3, 600), (600, 5)), 0, np.s_[..., 300]),
    "SDPA feature": (SDPA, 1, np.s_[..., -1]),
    "SDPA key": (SDPA, 2, np.s_[:, -1]),
    "SDPA mask": (SDPA, 3, np.s_[:, -1]),
    "MultiHeadAttention key": (MULTI_HEAD, 2, np.s_[-1]),
    "MultiHeadAttention query term": (MULTI_HEAD, "q_weight_data", np.s_[:, -1]),
    "MultiHeadAttention output term": (MULTI_HEAD, "out_weight_data", np.s_[:, -1]),
    "MultiHeadAttention bias": (MULTI_HEAD, "v_bias_data", np.s_[-1]),
    "RotaryEmbed": (wb.case("RotaryEmbed", (4, 3, 16), (3, 8), (3, 8)), 2, np.s_[-1, -1]),
}


def omitting(source, index):
    def kernel(case, options):
        inputs, weights = list(case.inputs), dict(case.weights)
        arrays = inputs if isinstance(source, int) else weights
        arrays[source] = arrays[source].copy()
        arrays[source][index] = 0
        return wb.run(case.replace(inputs=inputs, weights=weights), "reference")

    return wb.backend(kernel, isolate=False)


@pytest.mark.parametrize("precision", FLOAT_PRECISIONS)
@pytest.mark.parametrize("name", OMISSIONS)
def test_a_small_omission_fails(name, precision):
    case, source, index = OMISSIONS[name]
    assert wb.check(case, omitting(source, index), pack=4, precision=precision).verdict == "fail"
    assert not wb.check(case, omitting(source, np.s_[:0]), pack=4, precision=precision).failed


@pytest.mark.parametrize("name", ["InnerProduct", "Gemm term"])
def test_a_dropped_int8_term_fails(name):
    case, source, index = OMISSIONS[name]
    assert wb.check(case, omitting(source, index), precision="int8").verdict == "fail"
    assert wb.check(case, omitting(source, np.s_[:0]), precision="int8").verdict == "pass"


def test_a_dropped_term_is_named():
    case, source, index = OMISSIONS["MatMul"]
    report = wb.check(case, omitting(source, index), precision="fp16a")
    assert any(f.kind == "term" and "k=300" in f.message for f in report.findings), report


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e9, -1e4])
def test_a_causal_mask_leaves_a_tight_limit(hidden, kernels):
    mask = np.triu(np.full((5, 5), hidden, np.float32), 1)
    case = wb.case("SDPA", (16, 5, 8), (16, 5, 8), (16, 5, 8), mask, attn_mask=1)
    report = wb.check(case, kernels, pack=16)
    assert report.verdict == "pass", report
    assert report.limit[0].max() < 0.01
    np.testing.assert_array_equal(report.actual[0][:, 0], case.inputs[2][:, 0])


@pytest.mark.parametrize("layer", ["InnerProduct", "Gemm"])
def test_the_int8_form_is_near_the_float_one(layer):
    for case in wb.cases(layer):
        (exact,), (coarse,) = (wb.run(case, "reference", precision=p) for p in ("fp32", "int8"))
        assert np.linalg.norm(coarse - exact) <= 0.03 * np.linalg.norm(exact), case


@pytest.mark.parametrize("layer", ["InnerProduct", "Gemm"])
def test_the_int8_form_agrees_with_ncnn(layer):
    pytest.importorskip("ncnn")
    for case in wb.cases(layer):
        report = wb.check(case, "ncnn", pack=8, precision="int8", memory=None)
        assert report.verdict in ("pass", "skip"), report


@pytest.mark.full
@pytest.mark.parametrize("layer", ["InnerProduct", "Gemm"])
def test_the_int8_kernels_pass(layer, kernels):
    cases = [case.replace(data=data) for case in wb.cases(layer) for data in GENERATORS]
    sweep = wb.sweep(cases, [kernels], pack=[1, 4, 8, 16], precision=["int8"])
    for report in sweep:
        assert_correct(report)


@pytest.mark.parametrize(
    ("line", "shapes", "name"),
    [
        ("InnerProduct a 1 1 x y 0=4 2=20", [(3, 4)], "weight_data_size"),
        ("Gemm a 2 1 x w y", [(3, 4), (5, 6)], "transB"),
        ("Gemm a 3 1 x w c y", [(3, 4), (4, 6), (5,)], "C has shape"),
        ("Gemm a 1 1 x y 5=1", [(3, 4)], "constantN"),
        ("Gemm a 1 1 x y 3=1 5=1 8=2 9=4 18=400", [(3, 4)], "quantize_term"),
        ("MatMul a 2 1 x w y", [(2, 3, 4), (3, 4, 5)], "broadcast"),
        ("MultiHeadAttention a 1 1 x y 0=6 1=4", [(3, 6)], "num_heads"),
        ("SDPA a 3 1 q k v y 7=1", [(1, 2, 3)] * 3, "kv_cache"),
        ("SDPA a 3 1 q k v y 18=2", [(1, 2, 3)] * 3, "int8_scale_term"),
        ("RotaryEmbed a 3 1 x c s y", [(1, 4, 6), (3, 3), (3, 3)], "caches"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(line, shapes, name):
    with pytest.raises(wb.WorkbenchError, match=name):
        wb.case_from_param(line, *shapes)
