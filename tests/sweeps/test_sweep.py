import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from workbench.sweeps import scheduling

CASE = wb.case("TanH", (8, 3, 5))


def wrong_when_packed(case, options):
    return np.tanh(case.inputs[0]) + (options.pack > 1)


WRONG = wb.backend(wrong_when_packed, isolate=False)


def verdicts(sweep):
    return [report.verdict for report in sweep]


def test_cells_come_in_order_and_as_a_frame():
    sweep = wb.sweep([CASE, CASE.replace(seed=1)], ["reference", WRONG], pack=[1, 4])
    assert verdicts(sweep) == ["pass", "pass", "pass", "fail"] * 2
    frame = sweep.to_frame()
    assert list(frame.pack) == [1, 4] * 4
    assert list(frame.backend[:3]) == ["reference", "reference", "wrong_when_packed"]
    assert sweep.failures == [sweep[3], sweep[7]]
    assert "FAIL 2/2" in str(sweep)


def test_only_failures_keep_their_tensors():
    passing, failing = wb.sweep(CASE, WRONG, pack=[1, 4])
    assert (passing.actual, len(failing.actual)) == ((), 1)
    assert 0 < passing.worst <= 1
    assert all(report.actual for report in wb.sweep(CASE, WRONG, pack=[1, 4], keep="all"))


def test_an_overview_stays_small_and_keeps_the_one_bad_element():
    case = wb.case("ReLU", (300, 70, 90))
    (y,) = wb.run(case, "reference")
    y[299, 69, 89] = -1
    (overview,) = wb.judge(case, y).without_tensors().overviews
    parts = (overview.grid, overview.plane, overview.lanes, overview.points)
    assert sum(part.nbytes for part in parts) < y.nbytes / 20
    assert all((part["index"] == y.size - 1).any() for part in parts)


def test_diff_lists_the_changed_verdicts():
    before, after = (wb.sweep(CASE, each, pack=[1, 4]) for each in ("reference", WRONG))
    (change,) = before.diff(after)
    assert (change.verdicts, change.after.options.pack) == (("pass", "fail"), 4)
    assert not before.diff(before)


def test_assert_layer_covers_every_pack_precision_and_hint():
    ran = [each for each in wb.assert_layer(CASE, "reference") if each.verdict != "skip"]
    assert (
        len({(r.options.pack, r.options.precision, r.options.shape_hint) for r in ran}) == 4 * 5 * 2
    )


def test_assert_layer_names_the_failure():
    with pytest.raises(
        AssertionError, match=r"(?s)fails only at pack 4, 8 and 16.*replay: wb.check"
    ):
        wb.assert_layer(CASE, WRONG, precision="fp32")


def test_assert_layer_fails_when_nothing_ran():
    with pytest.raises(AssertionError, match="Nothing ran"):
        wb.assert_layer(CASE, wb.backend("opencl", device="no such device"))


def test_a_warning_fails_only_when_strict():
    def in_14_bits(case, options):
        fraction, exponent = np.frexp(np.tanh(case.inputs[0]))
        return np.ldexp(np.rint(fraction * 2**14), exponent - 14)

    cheap = wb.backend(in_14_bits, isolate=False)
    wb.assert_layer(CASE, cheap, precision="fp32")
    with pytest.raises(AssertionError, match="WARN"):
        wb.assert_layer(CASE, cheap, precision="fp32", strict=True)


CASES = [CASE.replace(seed=seed) for seed in range(6)]


@pytest.mark.parametrize("pool", ["threads", "processes"])
def test_any_executor_gives_the_serial_verdicts(pool):
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) if pool == "threads" else ProcessPoolExecutor(1, spawn) as executor:
        sweep = wb.sweep(CASES, ["reference", WRONG], pack=[1, 4], executor=executor)
    assert verdicts(sweep) == ["pass", "pass", "pass", "fail"] * 6
    assert (sweep[3].case, sweep[3].backend) == (CASES[0], WRONG)


def test_a_long_sweep_moves_to_local_workers(monkeypatch):
    monkeypatch.setattr(scheduling, "_WORTH_WORKERS", 0)
    monkeypatch.setattr(scheduling, "_cores", lambda: 2)
    monkeypatch.setattr(scheduling, "_local", None)
    assert verdicts(wb.sweep(CASES, "reference", pack=[1, 4])) == ["pass"] * 12
    assert scheduling._local is not None
    scheduling._local.shutdown()


def test_a_dask_cluster_loses_nothing_when_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")
    killed = tmp_path / "killed"

    def dies_once(case, options):
        if case.given.get("seed") == 3 and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), 9)
        return wrong_when_packed(case, options)

    kernels = [wb.backend(dies_once, isolate=False), wrong_when_packed]
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        sweep = wb.sweep(CASES, kernels, pack=[1, 4], executor=client.get_executor())
    assert killed.exists()
    assert verdicts(sweep) == ["pass", "fail"] * 12


def test_a_kernel_that_is_right_in_one_corner_is_said_to_pass_only_there():
    def narrow_minded(case, options):
        return wb.run(case, "reference", **vars(options))[0] + (options.changed() != {"pack": 4})

    kernel = wb.backend(narrow_minded, isolate=False)
    sweep = wb.sweep(wb.case("TanH", (8, 3)), kernel, pack=[1, 4], precision=["fp32", "fp16s"])
    assert sweep.dependence == "It passes only at pack 4, and only at fp32."


@pytest.mark.full
def test_cases_of_a_function_a_format_and_a_large_size_run_on_dask():
    distributed = pytest.importorskip("distributed")

    def reference(x, w):
        return x @ w.T

    def kernel(x, w):
        if w.dtype == np.uint8:
            blocks = w.reshape(len(w), -1, 34)
            scales = blocks[..., :2].copy().view(np.float16).astype(np.float32)
            w = (blocks[..., 2:].view(np.int8) * scales).reshape(len(w), -1)
        return x[:, :64] @ w[:, :64].T

    cases = [
        wb.case(reference, wb.tensor("B 64"), (5, 64), sizes={"B": 2}),
        wb.case(reference, (2, 64), wb.tensor((5, 64), "q8_0")),
        wb.case(reference, (700, 65), (800, 65)),
    ]
    cluster = distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client:
        sweep = wb.sweep(cases, wb.backend(kernel, isolate=False), executor=client.get_executor())
    assert verdicts(sweep) == ["pass", "pass", "fail"]
    assert "axis1=64 is dropped" in sweep.failures[0].findings[0].message
