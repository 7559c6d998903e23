"""How a kernel is called for a function's case: types, sizes, views, outputs, and the other tools."""

import re
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest

import workbench as wb

torch = pytest.importorskip("torch")
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((6, 20), np.float32), RNG.standard_normal(20, np.float32)


def here(function, **settings):
    return wb.backend(function, isolate=False, **settings)


def rms_norm(x, w, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * w


def right(x, w, eps=1e-5):
    return rms_norm(x.astype(np.float32), w.astype(np.float32), eps).astype(x.dtype)


def without_tail(x, w, eps=1e-5):
    wide = x.astype(np.float32)
    body = wide[:, : x.shape[1] // 8 * 8]
    squares = (body * body).sum(-1, keepdims=True) / x.shape[1]
    return (wide / np.sqrt(squares + eps) * w.astype(np.float32)).astype(x.dtype)


def named(dtype="float32", **keywords):
    tensors = wb.tensor("B N", dtype), wb.tensor("N", dtype)
    return wb.case(rms_norm, *tensors, **{"sizes": {"B": 4, "N": 64}} | keywords)


def test_the_kernel_gets_what_the_examples_are_and_the_reference_float64():
    seen = {}

    def reference(x, positions, keep, *, scale):
        seen["reference"] = x.dtype, positions.dtype, keep.dtype
        return torch.where(keep, x * positions[:, None] * scale, 0)

    def kernel(x, positions, keep, *, scale):
        seen["kernel"] = x.dtype, x.stride(), positions.dtype, keep.dtype, scale
        return torch.where(keep, x.float() * positions[:, None] * scale, 0).to(x.dtype)

    x, positions = torch.randn(20, 6).half().T, torch.arange(6, dtype=torch.int32)
    wb.assert_matches(here(kernel), reference, x, positions, x > 0, scale=0.5, probe=False)
    assert seen["reference"] == (torch.float64, torch.int32, torch.bool)
    assert seen["kernel"] == (torch.float16, (1, 6), torch.int32, torch.bool, 0.5)


def test_float64_examples_reach_the_kernel_unrounded():
    x = RNG.standard_normal(9)
    assert wb.run(wb.case(np.negative, x), here(np.negative))[0].tolist() == (-x).tolist()


def test_added_data_keeps_to_domains_and_leaves_fixed_data():
    seen = []

    def kernel(p, table, ids):
        seen.append((p.min(), p.max(), table.tobytes(), ids.max()))
        return (p * table).sum(-1)[ids]

    tensors = (
        wb.tensor("B N", domain=(0, 1)),
        wb.tensor(W, fixed=True),
        wb.tensor((5,), "int32", domain=(0, "B")),
    )
    case = wb.case(
        lambda p, table, ids: (p * table).sum(-1)[ids], *tensors, sizes={"B": 3, "N": 20}
    )
    assert wb.check(case, here(kernel)).verdict == "pass"
    lows, highs, tables, ids = zip(*seen, strict=True)
    assert len(set(lows)) > 2 and min(lows) >= 0 and max(highs) <= 1 and max(ids) > 2
    assert set(tables) == {W.tobytes()}


def test_a_tail_that_the_cases_own_size_hides_is_found_and_shrunk():
    case, kernel = named("bfloat16"), here(without_tail)
    assert wb.check(case, kernel, probe=False).verdict == "pass"
    report = wb.check(case, kernel)
    assert report.verdict == "fail" and report.findings[0].kind == "term"
    assert re.search(
        r"N=\d.* dropped from the sum at test_calls.py:\d+", report.findings[0].message
    )
    assert "It is right when N is a multiple of 8." in report.notes
    assert wb.shrink(report).case.sizes["B"] == 1


def test_sizes_stay_unequal_reach_both_sides_of_tiles_and_keep_to_such_that():
    shapes = set()

    def kernel(x, w):
        shapes.add(x.shape)
        return without_tail(x, w)

    assert wb.check(named(such_that=lambda N: N % 32 == 0), here(kernel)).verdict == "pass"
    assert {b for b, _ in shapes} >= {1, 7, 8, 9, 63, 65}
    assert {n % 32 for _, n in shapes} == {0} and len({n for _, n in shapes}) > 3


def test_what_a_kernel_refuses_is_listed_and_is_no_failure():
    def kernel(x, w):
        assert x.shape[1] % 8 == 0 and x.flags.c_contiguous
        return right(x, w)

    report = wb.check(named(), here(kernel))
    assert report.verdict == "pass" and "It refused" in str(report)
    assert {"B=3, N=65", "x transposed in B and N"} <= set(report.refused)
    assert wb.check(named(sizes={"B": 2, "N": 9}), here(kernel)).verdict == "crash"


def as_if_contiguous(x, w):
    return right(np.lib.stride_tricks.as_strided(x, strides=(4 * x.shape[1], 4)), w)


def without_offset(x, w):
    return rms_norm(x.as_strided(x.shape, x.stride(), 0).numpy(), w.numpy())


def test_a_kernel_that_ignores_strides_fails_unless_it_is_declared_contiguous():
    with pytest.raises(
        AssertionError, match=r"layout: .* wrong with x transposed .* contiguous=True"
    ):
        wb.assert_matches(here(as_if_contiguous), rms_norm, X, W)
    assert (
        wb.assert_matches(here(as_if_contiguous), rms_norm, X, W, contiguous=True).verdict == "pass"
    )
    with pytest.raises(AssertionError, match="with x at an offset"):
        reference = lambda x, w: torch.nn.functional.rms_norm(x, w.shape, w, 1e-5)  # noqa: E731
        wb.assert_matches(here(without_offset), reference, *map(torch.from_numpy, (X, W)))


def into_out(x, w, out):
    out[...] = right(x, w)


def in_place(x, w):
    x[...] = right(x, w)


def in_place_and_returned(x, w):
    in_place(x, w)
    return x


@pytest.mark.parametrize("kernel", [into_out, in_place, in_place_and_returned])
def test_a_kernel_may_write_into_out_or_in_place(kernel):
    assert wb.assert_matches(here(kernel), rms_norm, X, W).verdict == "pass"
    with pytest.raises(AssertionError, match="scale"):
        wb.assert_matches(here(kernel), lambda x, w: rms_norm(x, w) * 1.01, X, W)


def test_out_may_be_given_and_what_is_left_of_it_is_named():
    assert wb.assert_matches(here(into_out), rms_norm, X, W, out=np.zeros_like(X)).verdict == "pass"

    def short(x, w, out):
        out[:-1] = right(x, w)[:-1]

    assert "unwritten" in {f.kind for f in wb.check(wb.case(rms_norm, X, W), here(short)).findings}


def add_and_norm(x, residual, w):
    residual += x
    return rms_norm(residual, w)


def test_what_the_reference_updates_is_an_output_too():
    def wrong_residual(x, residual, w):
        y = add_and_norm(x, residual, w)
        residual *= 2
        return y

    case = wb.case(add_and_norm, X, X[::-1].copy(), W)
    assert wb.check(case, here(add_and_norm)).verdict == "pass"
    assert "of output 1" in wb.check(case, here(wrong_residual)).summary
    pure = wb.check(case, here(lambda x, residual, w: right(x + residual, w)))
    assert pure.verdict == "pass" and "also changes residual" in str(pure)


def test_a_changed_input_a_stray_write_and_a_race_are_reported():
    def scribbles(x, w):
        y = right(x, w)
        w[3] = 0
        return y

    def overruns(x, w):
        np.lib.stride_tricks.as_strided(w, (21,))[20] = 1
        return right(x, w)

    calls = iter(range(10**6))
    kernels = {
        "w was changed by the kernel": scribbles,
        "wrote outside w": overruns,
        "nondeterministic": lambda x, w: right(x, w) + (next(calls) % 3 == 1),
    }
    for message, kernel in kernels.items():
        with pytest.raises(AssertionError, match=message):
            wb.assert_matches(kernel, rms_norm, X, W)


def test_a_lambda_runs_in_the_worker_and_one_that_cannot_travel_runs_here():
    assert (
        wb.assert_matches(lambda x, w, eps: right(x, w, eps), rms_norm, X, W, eps=0.1).verdict
        == "pass"
    )
    assert (
        wb.check(wb.case(rms_norm, X, W), lambda x, w: __import__("os").abort()).verdict == "crash"
    )
    lock = threading.Lock()
    assert wb.assert_matches(lambda x, w: lock and right(x, w), rms_norm, X, W).verdict == "pass"


def test_a_kernel_is_pickled_once_in_a_check_and_anew_when_its_report_is_replayed():
    gains, pickles = [1.0], []

    class Gain:
        def __reduce__(self):
            pickles.append(gains[0])
            return float, (gains[0],)

    gain = Gain()
    report = wb.check(wb.case(rms_norm, X, W), lambda x, w: right(x, w) * gain)
    assert report.verdict == "pass"
    gains[0] = 1.5
    assert wb.check(report.case, report.backend).verdict == "fail"
    assert pickles == [1.0, 1.5]


def test_a_warn_is_a_python_warning_or_with_strict_an_error():
    def narrow(a, b):
        return wb.round_to(a, "float16") @ wb.round_to(b, "float16")

    with pytest.warns(UserWarning, match="explained by float16 operands") as caught:
        wb.assert_matches(here(narrow), np.matmul, X, X.T.copy())
    assert caught[0].filename == __file__
    with pytest.raises(AssertionError):
        wb.assert_matches(here(narrow), np.matmul, X, X.T.copy(), strict=True)
    declared = wb.Precision(operands="float16")
    assert wb.assert_matches(
        here(narrow), np.matmul, X, X.T.copy(), precision=declared, strict=True
    )


def test_a_sweep_over_precisions_gives_the_kernel_those_types():
    seen = set()

    def kernel(x, w):
        seen.add(x.dtype)
        return right(x, w)

    sweep = wb.sweep(
        wb.case(rms_norm, X, W), here(kernel), precision=["fp32", "fp16s", "bf16s", "int8"]
    )
    assert [each.verdict for each in sweep] == ["pass", "pass", "pass", "skip"]
    assert seen == {np.dtype(each) for each in (np.float32, np.float16, ml_dtypes.bfloat16)}
    assert wb.check(named("float16"), here(right), precision="bf16s").verdict == "skip"


def test_a_module_called_like_a_layer_is_not_taken_for_it():
    assert wb.check(wb.case(torch.nn.Softmax(0), (6, 20)), "numba").verdict == "skip"


def test_a_report_is_saved_drawn_explored_and_replayed(tmp_path):
    report = wb.check(named("bfloat16", sizes={"B": 4, "N": 36}, eps=1e-4), here(without_tail))
    wb.save(report, tmp_path / "r.wb")
    loaded = wb.load(tmp_path / "r.wb")
    assert str(loaded) == str(report)
    again = loaded.case.replace(reference=rms_norm)
    assert wb.judge(again, report.actual).verdict == "fail"
    assert eval(report.replay.replace("report.backend", "here(without_tail)")).verdict == "fail"

    grid, plane = wb.heatmap(loaded, channel="N", depth="B").axes[:2]
    assert (grid.get_ylabel(), grid.get_xlabel(), plane.get_xlabel()) == ("N", "B", "B")
    with pytest.raises(wb.WorkbenchError, match="'B', 'N'"):
        wb.heatmap(report, channel="C")

    explorer = wb.explore(report)
    explorer.shape.value = "2, 9; 9"
    assert explorer.report.case.sizes == {"B": 2, "N": 9} and explorer.report.failed


@pytest.mark.full
def test_a_written_test_fails_with_the_report_and_no_frame_of_ours(tmp_path):
    case = wb.case(lambda x: x.sum(-1), wb.tensor("B N"), sizes={"B": 4, "N": 64})
    wb.check(case, lambda x: x[:, : x.shape[1] // 8 * 8].sum(-1)).to_test(tmp_path / "test_sum.py")
    (tmp_path / "test_line.py").write_text(
        "import numpy as np, workbench as wb\n"
        "def test_it():\n    wb.assert_matches(np.cos, np.sin, (4, 5))\n"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 failed" in run.stdout and "is a multiple of 8" in run.stdout
    assert "FAIL  sin (4, 5) float32" in run.stdout and "workbench/" not in run.stdout


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wb.case(rms_norm, wb.tensor("B N"), W), "length of B, N"),
        (lambda: named(sizes={"B": 1, "M": 2}), "Unknown axis 'M'"),
        (
            lambda: wb.case(rms_norm, wb.tensor(X, axes="B N"), wb.tensor(W[:3], axes="N")),
            "w has N=3, but N is 20",
        ),
        (lambda: named(such_that=lambda N: N % 7 == 0), "such_that does not hold"),
        (lambda: wb.case(rms_norm, X, torch.ones(20)), "some PyTorch's"),
        (lambda: wb.tensor(X, axes="B"), "must be 2 names"),
        (lambda: wb.tensor("B", "flaot16"), "Did you mean 'float16'"),
        (lambda: wb.tensor(X, "int8"), "int8 cannot hold"),
        (lambda: wb.tensor("B", domain=(1, 0)), r"must be \(low, high\)"),
        (lambda: wb.case(rms_norm, 1.0, 2.0), "no tensor"),
        (lambda: wb.case(lambda x: None, X), "returns no arrays"),
    ],
)
def test_a_bad_call_is_named(make, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        make()
