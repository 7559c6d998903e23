import runpy

import numpy as np
import pytest

import workbench as wb

BIG = wb.case(
    "Convolution", (12, 11, 13), num_output=32, kernel_w=3, pad_left=1, bias_term=1, seed=5
)


def last_lane(case, options):
    (y,) = wb.run(case, "reference", precision=options.precision)
    if options.pack >= 8:
        y[7::8] += 1
    return y


def test_shrinking_keeps_the_kind_and_drops_the_rest():
    report = wb.check(
        BIG, wb.backend(last_lane, isolate=False), pack=16, precision="fp16s", shape_hint=True
    )
    small = wb.shrink(report, seconds=600)
    assert (small.verdict, small.findings[0].kind) == ("fail", "lane")
    assert small.options == wb.Options(pack=8)
    assert small.case.output_shapes[0][0] <= 16
    assert small.case.inputs[0].size <= 9
    assert "seed" not in small.case.given


def test_given_arrays_are_cut_down_when_their_values_matter():
    def breaks_on_seven(case, options):
        if (case.inputs[0] == 7).any():
            raise ValueError
        return wb.run(case, "reference")

    x = np.zeros((6, 9, 9), np.float32)
    x[1, 2, 0] = 7
    case = wb.case("Scale", x, weights={"scale_data": np.ones(6)})
    small = wb.shrink(wb.check(case, wb.backend(breaks_on_seven, isolate=False)))
    assert (small.verdict, small.case.input_shapes) == ("crash", ((2, 3, 1),))


def test_there_must_be_something_to_shrink():
    with pytest.raises(wb.WorkbenchError, match="nothing to shrink"):
        wb.shrink(wb.check(BIG, "reference"))
    with pytest.raises(wb.WorkbenchError, match="no kernel"):
        wb.shrink(wb.judge(BIG, np.zeros(BIG.output_shapes[0])))


@pytest.mark.parametrize(
    "case", [BIG, wb.case("ReLU", np.ones((8, 100))), wb.case("ReLU", [0.1, np.inf] * 4)]
)
def test_the_replay_line_replays(case):
    report = wb.check(
        case, wb.backend(last_lane, isolate=False), pack=8, precision="bf16s", memory=None
    )
    again = eval(report.replay, {"wb": wb, "np": np, "report": report})
    assert str(again) == str(report)


def run_written(report, tmp_path):
    report.to_test(tmp_path / "test_it.py")
    (test,) = (
        f
        for name, f in runpy.run_path(str(tmp_path / "test_it.py")).items()
        if name.startswith("test_")
    )
    test()


def test_a_failure_becomes_a_test_that_fails(tmp_path):
    offset = 1
    report = wb.check(
        wb.case("ReLU", np.ones((8, 100))), lambda case, options: case.inputs[0] + offset
    )
    with pytest.raises(AssertionError, match="FAIL  ReLU"):
        run_written(report, tmp_path)
    with pytest.raises(wb.WorkbenchError, match="exists already"):
        report.to_test(tmp_path / "test_it.py")


def test_a_written_test_keeps_kernel_source_as_text(tmp_path, opencl):
    source = wb.kernel_source("TanH").replace("tanh(a)", "sin(a)") + "// ''' \"\"\" \\ {x}\n"
    report = wb.check(wb.case("TanH", (8, 5)), wb.opencl_kernel(source), pack=4)
    with pytest.raises(AssertionError, match="FAIL  TanH"):
        run_written(report, tmp_path)
    assert runpy.run_path(str(tmp_path / "test_it.py"))["SOURCE"] == source


def test_a_written_test_holds_functions_as_source(tmp_path):
    gain = np.float32(2)

    def scaled(x: np.ndarray, by=(1, gain)) -> np.ndarray:
        return x * by[1] + sum(0 * n for n in range(2))

    right, wrong = (lambda x: scaled(x)), (lambda case, options: scaled(case.inputs[0]) / gain**2)
    report = wb.check(wb.case("Double", (8, 5), reference=right), wrong)
    assert "pickle" not in report.to_test()
    with pytest.raises(AssertionError, match=r"scale: actual ÷ expected is 0\.25"):
        run_written(report, tmp_path)


def test_two_values_of_one_name_stay_apart_in_a_written_test(tmp_path):
    def times(gain):
        return lambda x: x * gain

    def kernel(gain):
        return lambda case, options: case.inputs[0] * gain

    report = wb.check(wb.case("Double", (8, 5), reference=times(2.0)), kernel(3.0))
    with pytest.raises(AssertionError, match=r"scale: actual ÷ expected is 1\.5"):
        run_written(report, tmp_path)
