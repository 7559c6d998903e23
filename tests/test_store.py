import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench import store

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


def off_when_packed(case, options):
    return np.tanh(case.inputs[0]) + (options.pack > 1)


def results():
    case = wb.case("TanH", (8, 3, 5), data="special")
    kernel = wb.backend(off_when_packed, isolate=False)
    return case, wb.check(case, kernel, pack=4), wb.sweep(case, [kernel, "reference"], pack=[1, 4])


def test_results_come_back_whole(tmp_path):
    for result in results():
        wb.save(result, tmp_path / "it.wb")
        assert repr(wb.load(tmp_path / "it.wb")) == repr(result)
    loaded = wb.load(tmp_path / "it.wb")
    assert loaded.to_frame().equals(result.to_frame())
    assert wb.heatmap(loaded).png() == wb.heatmap(result).png()
    assert wb.heatmap(loaded[0]).png() == wb.heatmap(result[0]).png()
    np.testing.assert_array_equal(loaded[1].actual, result[1].actual)
    assert loaded.versions["numpy"] == loaded[0].versions["numpy"] == np.__version__
    assert wb.explore(loaded).report is loaded[1]
    assert wb.check(loaded[0].case, "reference").verdict == "pass"


def test_a_function_is_not_saved_but_can_be_given_again(tmp_path):
    wb.save(wb.case("Mine", (4,), reference=np.sin), tmp_path / "it.wb")
    case = wb.load(tmp_path / "it.wb")
    with pytest.raises(wb.WorkbenchError, match="sin was not saved"):
        wb.judge(case, np.sin(case.inputs[0]))
    assert wb.judge(case.replace(reference=np.sin), np.sin(case.inputs[0])).verdict == "pass"


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    case, report, _ = results()
    wb.save(case, tmp_path / "it.wb")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(wb.WorkbenchError, match="No space"):
        wb.save(report, tmp_path / "it.wb")
    assert [path.name for path in tmp_path.iterdir()] == ["it.wb"]
    assert repr(wb.load(tmp_path / "it.wb")) == repr(case)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 3}, "has format 3"),
        ({"records": [["Popen", {}]]}, "damaged"),
        ({"result": {"array": ["<f8", [10**12], 0]}}, "damaged"),
        ({"result": {"array": ["|O", [1], 0]}}, "damaged"),
    ],
)
def test_a_strange_file_is_refused(tmp_path, change, words):
    with zipfile.ZipFile(tmp_path / "it.wb", "w") as archive:
        archive.writestr(
            "workbench.json", json.dumps({"format": 1, "records": [], "result": None} | change)
        )
        archive.writestr("arrays.bin", bytes(8))
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.load(tmp_path / "it.wb")


def test_a_missing_or_cut_file_is_named(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="No such file"):
        wb.load(tmp_path / "it.wb")
    (tmp_path / "it.wb").write_bytes((FIXTURES / "sweep.wb").read_bytes()[:500])
    with pytest.raises(wb.WorkbenchError, match="damaged"):
        wb.load(tmp_path / "it.wb")


def test_format_1_still_opens():
    """These files must never be written again."""
    case, report, sweep = (wb.load(FIXTURES / f"{name}.wb") for name in ("case", "report", "sweep"))
    assert (case.layer, case.params["num_output"], case.weights["weight_data"].shape) == (
        "Convolution",
        8,
        (8, 2, 3, 3),
    )
    assert wb.check(case, "reference").verdict == "pass"
    assert (report.verdict, report.findings[0].kind, report.ran.precision) == (
        "fail",
        "lane",
        "fp16s",
    )
    assert not report.actual[0][3].any() and report.expected[0][3].all()
    assert [each.verdict for each in sweep] == ["pass", "pass", "fail", "fail"]
    for result in (report, sweep, sweep[0]):
        assert wb.heatmap(result).png()


def test_format_1_traces_and_plans_still_open(tmp_path):
    trace, plan = (wb.load(FIXTURES / f"{name}.wb") for name in ("trace", "plan"))
    assert list(trace.to_frame().name) == ["in0", "conv", "soft"]
    assert trace["conv"].own_error == pytest.approx(0.0025, abs=1e-4)
    assert (plan.keep, plan.met) == (("conv",), True)
    assert (
        wb.heatmap(trace).png() and wb.heatmap(trace, layer="conv").png() and wb.heatmap(plan).png()
    )
    wb.save(trace, tmp_path / "again.wb")
    assert wb.load(tmp_path / "again.wb").to_frame().equals(trace.to_frame())


def test_format_2_still_opens():
    """These files must never be written again."""
    warned, failed = (wb.load(FIXTURES.with_name("format-2") / f"{n}.wb") for n in ("warn", "fail"))
    assert warned.options.precision == wb.Precision(functions="fast")
    assert warned.arithmetic == wb.Precision(functions="fast", operands="tf32")
    assert any("the clamp to 6" in each for each in warned.survivors)
    assert np.isnan(failed.counterexample.actual[0]).any() and np.isfinite(failed.actual).all()
    assert wb.heatmap(failed).png()


def test_a_result_keeps_what_made_it_when_it_is_saved_again(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.python_version", lambda: "later")
    for name in ("report", "judged", "sweep", "trace", "plan"):
        wb.save(wb.load(FIXTURES / f"{name}.wb"), tmp_path / "again.wb")
        again = wb.load(tmp_path / "again.wb")
        assert again.versions["python"].startswith("3.12") and again.versions["numba"]
    assert again.device == "numpy"


def test_a_saved_case_of_a_function_opens_whole():
    report = wb.load(FIXTURES.with_name("format-2") / "function.wb")
    assert report.headline == "PASS  scaled_sum (B=2, N=8) bfloat16, int32   kernel"
    assert "B=2, N=1" in report.refused and report.overviews[0].axes == ("B",)
    case = report.case.replace(reference=lambda x, table, gain: (x * table).sum(-1) * gain)
    assert case.specs[0].domain == (0, 1) and case.inputs[1].tolist() == list(range(8))
    assert wb.judge(case, report.actual).verdict == "pass"


def test_a_diff_a_quantised_plan_and_a_scaled_case_of_format_2_open():
    found, plan, case = (
        wb.load(FIXTURES.parent / f"format-2/{name}.wb") for name in ("diff", "quantised", "scaled")
    )
    assert found.first_divergence == "1" and wb.heatmap(found).axes
    assert plan.met and "int4_channel" in str(plan)
    assert case.specs[1].dtype == "q4_0" and case.specs[1].parts[0].shape == (2, 18)


def test_the_fixtures_hold_every_kind_of_record():
    """So that no field can be renamed or dropped without a migration."""
    kinds = set()
    for path in FIXTURES.parent.glob("format-*/*.wb"):
        assert repr(wb.load(path))
        with zipfile.ZipFile(path) as archive:
            kinds |= {kind for kind, _ in json.loads(archive.read("workbench.json"))["records"]}
    assert kinds == set(store._RECORDS)
