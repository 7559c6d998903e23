"""A large case is judged in parts, and gets the verdict that it would get whole."""

import numpy as np
import pytest

import workbench as wb
from workbench.numerics.tiles import in_tiles
from workbench.programs.on_device import in_pytorch
from workbench.programs.slicing import Slicer
from workbench.programs.values import outputs_of
from workbench.testcases import part
from workbench.testcases.oracle import program_of
from workbench.verdict import trial

ROWS, WIDTH = 384, 1024


def here(kernel):
    return wb.backend(kernel, isolate=False, contiguous=True)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def rms(x, w):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w


def product(a, b):
    return a @ b


def attention(q, k, v):
    q, k, v = (x.reshape(2, 24, 4, 8).transpose(0, 2, 1, 3) for x in (q, k, v))
    scores = q.reshape(8, 24, 8) @ k.reshape(8, 24, 8).swapaxes(1, 2)
    scores = np.where(np.tri(24, dtype=bool), scores, -np.inf)
    return softmax(scores.reshape(2, 4, 24, 24)) @ v


def normals(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def is_in_parts(report):
    return report.limit[0].dtype == np.float32


PROGRAMS = {
    "softmax": (softmax, (6, 9)),
    "product": (product, (3, 6, 5), (5, 7)),
    "its own transpose": (lambda x: x @ x.T, (6, 5)),
    "attention": (attention, *[(2, 24, 32)] * 3),
    "halves": (lambda x: np.concatenate([-x[..., 4:], x[..., :4]], -1) * x, (5, 6, 8)),
    "padded": (lambda x: np.pad(x, ((0, 0), (1, 2))) * 2, (6, 5)),
    "reversed": (lambda x: x[::-1] + x, (6, 5)),
    "gathered": (lambda x: x[[3, 0, 0, 5, 1]] * 2, (6, 5)),
    "running": (lambda x: np.cumsum(x, 1), (6, 5)),
    "two outputs": (lambda x: (x - x.mean(1, keepdims=True), x.mean(1)), (6, 5)),
    "a loss beside it": (lambda x: (x * 2, x.sum()), (6, 5)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_slice_gives_those_rows_of_the_whole(name):
    case = wb.case(*PROGRAMS[name])
    program, rng = program_of(case), np.random.default_rng(0)
    slicer, whole = Slicer(program), outputs_of(program, case.feeds)
    axes = [axis for axis, n in enumerate(slicer.shape) if n > 2]
    for count in (1, 2, 3):
        rows = {a: np.sort(rng.choice(slicer.shape[a], count, replace=False)) for a in axes}
        sliced = slicer.sliced(rows)
        small = {key: cut.of(case.feeds[key]) for key, cut in sliced.inputs.items()}
        spread = {key: cut.spread(small[key]) for key, cut in sliced.inputs.items()}
        found = zip(
            outputs_of(sliced.program, small), whole, outputs_of(program, spread), strict=True
        )
        for cut, (ours, theirs, again) in zip(sliced.outputs, found, strict=True):
            np.testing.assert_allclose(ours, cut.of(theirs), 1e-12, 1e-14)
            np.testing.assert_allclose(ours, cut.of(again), 1e-12, 1e-14)


def test_the_rows_of_attention_are_followed_through_merged_heads():
    sliced = Slicer(program_of(wb.case(*PROGRAMS["attention"]))).sliced({1: [1], 2: [3, 20]})
    assert {n.shape[-2:] for n in sliced.program.sums} == {(2, 24), (2, 1), (2, 8)}
    assert all(n.size <= 2 * 2 * 24 for n in sliced.program.sums)


@pytest.mark.parametrize("name", PROGRAMS)
def test_pytorch_gives_a_program_the_same_values(name):
    pytest.importorskip("torch")
    case = wb.case(*PROGRAMS[name])
    program = program_of(case)
    pairs = zip(
        in_pytorch("cpu", program, case.feeds), outputs_of(program, case.feeds), strict=True
    )
    for ours, theirs in pairs:
        np.testing.assert_allclose(ours, theirs, 1e-12, 1e-14)


def changed(function, change):
    def kernel(*xs):
        y = function(*(x.astype(np.float32) for x in xs))
        change(y)
        return y.astype(xs[0].dtype)

    return kernel


CASES = {
    "softmax": (softmax, (ROWS, WIDTH)),
    "rms": (rms, (ROWS, WIDTH), (WIDTH,)),
    "product": (product, (640, 96), (96, 700)),
}


@pytest.fixture(scope="module", params=[(n, t) for n in CASES for t in ("float32", "float16")])
def large(request):
    (function, *shapes), dtype = CASES[request.param[0]], request.param[1]
    return function, wb.case(function, *normals(*shapes, dtype=dtype))


def test_a_correct_kernel_passes(large):
    function, case = large
    report = wb.check(case, here(changed(function, lambda y: None)))
    assert (report.verdict, is_in_parts(report)) == ("pass", True), report
    assert report.expected[0].shape == report.budget[0].shape == case.output_shapes[0]
    assert f"all {report.actual[0].size:,} elements" in str(report)


def test_one_element_just_over_its_limit_is_found(large, monkeypatch):
    function, case = large
    outputs = function(*case.inputs).astype(case.dtype)
    with monkeypatch.context() as whole:
        whole.setattr(part, "_LARGE", np.inf)
        exact = wb.judge(case, outputs)
    assert not is_in_parts(exact)
    rng = np.random.default_rng(1)
    sizes = np.abs(exact.expected[0])[150:250]
    places = (sizes.argmin(), sizes.argmax(), rng.integers(sizes.size))
    for row, column in (np.unravel_index(each, sizes.shape) for each in places):
        wrong, at = outputs.copy(), (row + 150, column)
        wrong[at] = exact.expected[0][at] + 1.6 * exact.limit[0][at]
        report = wb.judge(case, wrong)
        assert report.verdict in ("warn", "fail") and is_in_parts(report)
        wrong[at] += np.abs(outputs).max()
        report = wb.judge(case, wrong)
        assert report.failed and f"axis0={at[0]} axis1={at[1]}:" in report.summary


def test_a_slip_is_named_with_its_line():
    def kernel(x, w):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float32(1e-6)) * w

    case = wb.case(rms, *normals((ROWS, WIDTH), (WIDTH,), dtype="float16"))
    report = wb.check(case, here(changed(kernel, lambda y: None)))
    assert report.verdict == "fail" and is_in_parts(report)
    assert "the constant 1e-05 is 1e-06 at test_large.py" in report.findings[0].message
    assert wb.check(report.counterexample.case, here(kernel), probe=False).failed


def test_added_data_runs_at_the_full_size():
    def kernel(x):
        return softmax(x) if len(x) < ROWS else np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    report = wb.check(wb.case(softmax, (ROWS, WIDTH)), here(kernel))
    assert is_in_parts(report) and "the maximum is not subtracted" in report.findings[0].message


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda y: y[:, -8:].fill(1), "tail", "the last 8 of 1400 along axis1"),
        (lambda y: y[500].fill(0), "unwritten", "axis0 = 500"),
        (lambda y: np.multiply(y, 1.001, out=y), "scale", "1.001"),
        (lambda y: y[333, 777:778].fill(np.nan), "mismatch", "axis0=333 axis1=777"),
    ],
)
def test_findings_count_the_rows_of_the_whole_case(change, kind, words):
    case = wb.case(product, *normals((1200, 96), (96, 1400)))
    report = wb.check(case, here(changed(product, change)))
    assert (report.verdict, report.findings[0].kind, is_in_parts(report)) == ("fail", kind, True)
    assert words in report.findings[0].message


def test_a_weaker_arithmetic_is_named():
    def kernel(a, b):
        return wb.round_to(a, "tf32") @ wb.round_to(b, "tf32")

    report = wb.check(wb.case(product, *normals((1200, 96), (96, 1400))), here(kernel))
    assert (report.verdict, report.arithmetic.operands, is_in_parts(report)) == (
        "warn",
        "tf32",
        True,
    )


def test_the_worst_of_many_results_are_not_taken_for_typical_ones():
    a, b = normals((200_000, 24), (24, 1))
    outputs = wb.round_to(a, "tf32") @ wb.round_to(b, "tf32")
    report = wb.judge(wb.case(product, a, b), outputs, precision="tf32")
    assert (report.verdict, is_in_parts(report)) == ("pass", True)


def test_rows_of_another_size_hide_nothing():
    a, b = normals((1200, 96), (96, 1400))
    a[600] *= 1e-4
    a[700] *= 1e4
    case, outputs = wb.case(product, a, b), a @ b
    assert wb.judge(case, outputs).verdict == "pass"
    outputs[600, 900] += 1e-6
    assert wb.judge(case, outputs).verdict == "fail"


def test_one_element_of_a_product_is_not_put_down_to_a_float16_accumulator():
    a, b = normals((40, 3072), (3072, 24))
    case, outputs = wb.case(product, a, b), a @ b
    outputs[20, 7] *= 1.01
    assert wb.judge(case, outputs).verdict == "fail"
    outputs[20, 7] = np.float16(outputs[20, 7])  # it ends in zeros, as such a sum's results do
    assert wb.judge(case, outputs).verdict == "fail"
    terms = (a[:, None] * b.T).astype(np.float16).reshape(40, 24, 8, -1)
    in_parts = np.cumsum(terms, -1, np.float16)[..., -1].sum(-1, np.float32)
    assert "a float16 accumulator" in wb.judge(case, in_parts).findings[0].message


def test_right_results_that_end_in_zeros_excuse_no_wrong_one():
    a, b = (np.rint(2 * x) for x in normals((16, 64), (64, 16)))
    outputs = a @ b
    outputs[3, 4] *= np.float32(1.0003)
    assert wb.judge(wb.case(product, a, b), outputs).verdict == "fail"


def test_a_failure_with_no_known_cause_is_judged_whole(monkeypatch):
    (x,) = normals((768, 768))
    case = wb.case(lambda x: 2 * x + 1, x)
    assert wb.judge(case, 2 * x.T + 1).findings[0].kind == "layout"
    monkeypatch.setattr(trial, "_DIAGNOSED", 0)
    assert wb.judge(case, 2 * x.T + 1).findings[0].kind == "mismatch"


@pytest.mark.full
def test_a_view_is_run_at_the_full_size():
    def kernel(x):
        return softmax(np.lib.stride_tricks.as_strided(x, strides=(4 * WIDTH, 4)))

    case = wb.case(softmax, (ROWS, WIDTH))
    assert wb.check(case, wb.backend(kernel, isolate=False)).findings[0].kind == "layout"
    assert "4 views" in str(wb.check(case, softmax))


def test_a_pytorch_kernel_gets_its_views_and_may_need_gradients():
    torch = pytest.importorskip("torch")
    strides = set()

    def kernel(x):
        strides.add((tuple(x.shape), x.stride(), x.requires_grad))
        return x.softmax(-1)

    case = wb.case(lambda x: x.softmax(-1), torch.randn(ROWS, WIDTH, requires_grad=True))
    report = wb.check(case, wb.backend(kernel, isolate=False))
    assert (report.verdict, is_in_parts(report)) == ("pass", True)
    steps = [(WIDTH, 1), (1, ROWS), (WIDTH + 4, 1), (2 * WIDTH, 2)]
    assert strides == {((ROWS, WIDTH), each, True) for each in steps}


@pytest.mark.parametrize(("channels", "groups"), [(16, 1), (12, 4)])
def test_a_convolution_is_cut_into_its_samples(channels, groups):
    torch = pytest.importorskip("torch")

    def convolution(x, w, bias):
        return torch.nn.functional.conv2d(x, w, bias, padding=1, groups=groups).relu()

    def spoilt(x, w, bias):
        y = convolution(x, w, bias)
        y[9, 5, 20, 30] += 2
        return y

    shapes = (16, 4, 48, 48), (channels, 4 // groups, 3, 3), (channels,)
    case = wb.case(convolution, *map(torch.from_numpy, normals(*shapes)))
    report = wb.check(case, here(convolution))
    assert (report.verdict, is_in_parts(report)) == ("pass", True)
    report = wb.check(case, here(spoilt))
    assert report.failed and "axis0=9 axis1=5 axis2=20 axis3=30" in report.summary


def test_the_values_from_recording_serve_only_the_data_that_was_recorded():
    (x,) = normals((1100, 1000))
    for other in (x, -x):
        case = wb.case(lambda x: 2 * x, x).holding([other], {})
        np.testing.assert_array_equal(wb.judge(case, 2 * other).expected[0], 2 * other)


def test_a_large_dump_with_few_values_is_still_seen_to_be_printed():
    x = np.zeros((1100, 1000), np.float32)
    x[500, 1:17] = normals((16,))[0]
    report = wb.judge(wb.case(lambda x: x / 3, x), np.round(x.astype(float) / 3, 5).astype("f4"))
    assert report.verdict == "pass" and "as if printed" in str(report)


@pytest.mark.parametrize("shape", [(), (5,), (1 << 21,), (3, 1 << 19), (300, 70, 60)])
def test_tiles_cover_each_element_once(shape):
    counts = np.zeros(shape, np.int8)
    in_tiles(lambda tile: counts.__setitem__(tile, counts[tile] + 1), shape)
    assert (counts == 1).all()


def counting(function, calls):
    return here(lambda *xs: calls.append(None) or function(*xs))


@pytest.mark.parametrize("term", [39_970, pytest.param(0, marks=pytest.mark.full)])
def test_probes_that_share_a_run_find_one_dropped_term(term):
    def kernel(x):
        e = np.exp(x - x.max(-1, keepdims=True))
        return e / np.delete(e, term, -1).sum(-1, keepdims=True)

    case = wb.case(softmax, wb.tensor((16, 40_000), "bfloat16"))
    report = wb.check(case, here(changed(kernel, lambda y: None)))
    assert report.failed and f"axis1={term} is dropped" in report.findings[0].message


def test_the_last_term_is_probed_in_the_last_row():
    def kernel(x):
        seen = x.copy()
        seen[128:, -1] = -np.inf
        e = np.exp(x - seen.max(-1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    case = wb.case(softmax, wb.tensor((131, 4099), "float16"))
    report = wb.check(case, here(changed(kernel, lambda y: None)))
    assert report.failed and "axis1=4098 is dropped from the maximum" in str(report)


def test_a_wrong_row_that_a_shared_run_meets_keeps_its_number():
    def kernel(x, w, out):
        y = rms(x.astype(np.float32), w)
        out[:40], out[41:] = y[:40], y[41:]

    case = wb.case(rms, *normals((70, 4099), (4099,), dtype="float16"))
    finding = wb.check(case, here(kernel)).findings[0]
    assert finding.kind == "unwritten" and "axis0 = 40" in finding.message


def test_probes_share_a_run_only_where_the_rows_are_alike():
    def graded(x):
        return softmax(x) * np.arange(1, 17)[:, None]

    def weighted(x, w):
        return softmax(x) * w

    w, counts = wb.tensor(normals((16, 1))[0], fixed=True), []
    for function, *more in ((softmax,), (graded,), (weighted, w)):
        report = wb.check(wb.case(function, (16, 40_000), *more), counting(function, calls := []))
        assert (report.verdict, is_in_parts(report)) == ("pass", True), report
        counts.append(len(calls))
    assert counts[0] < 0.7 * min(counts[1:])


@pytest.mark.parametrize("how", ["in place", "out"])
def test_a_kernel_may_return_nothing(how):
    def in_place(x):
        x[...] = softmax(x)

    def to_out(x, out):
        out[...] = softmax(x)

    report = wb.check(wb.case(softmax, (ROWS, WIDTH)), here(to_out if how == "out" else in_place))
    assert report.verdict == "pass" and is_in_parts(report)


def test_work_on_one_case_is_used_again_only_for_the_same_reference():
    def clipped(x, top):
        return np.minimum(softmax(x), top)

    def kernel(x, top):
        return clipped(x, 0.5)

    cases = [wb.case(clipped, (ROWS, WIDTH), top=top) for top in (0.5, 0.5, 0.25)]
    known = [trial.Trial(case, wb.Options(), None).sampling.known for case in cases]
    assert known[0] is known[1] is not known[2]
    assert [wb.check(case, here(kernel)).verdict for case in cases] == ["pass", "pass", "fail"]


def test_a_mask_stays_one_though_the_sampled_rows_hide_nothing():
    mask = np.zeros((ROWS, WIDTH), np.float32)
    mask[100:200, 512:] = -np.inf
    case = wb.case(lambda x, mask: softmax(x + mask), (ROWS, WIDTH), mask)
    report = wb.check(case, here(lambda x, mask: softmax(np.where(mask < 0, -np.inf, x))))
    assert (report.verdict, is_in_parts(report)) == ("pass", True)


@pytest.mark.parametrize("fill", [-1e20, np.finfo("f4").min, -np.inf])
def test_huge_results_hide_nothing(fill):
    (x,) = normals((640, 512))
    case = wb.case(
        lambda x, keep: np.where(keep, x / 7, np.float32(fill)), x, x.T.reshape(x.shape) < 1
    )
    outputs = case.reference(*case.inputs)
    assert wb.judge(case, outputs).verdict == "pass"
    outputs[333, np.argmax(outputs[333])] *= 1.5
    report = wb.judge(case, outputs)
    assert report.failed and is_in_parts(report) and "At least 1 of" in report.summary


def test_padding_at_both_ends_neither_hides_a_fault_nor_warns():
    def padded(x, keep, eps=1e-6):
        return np.where(keep, x / np.sqrt((x * x).mean(-1, keepdims=True) + eps), 0 * x)

    case = wb.case(padded, (640, 512), np.abs(np.arange(640) - 320)[:, None] < 270)
    assert wb.check(case, here(padded)).verdict == "pass"
    report = wb.check(case, here(lambda x, keep: padded(x, keep, 0)))
    assert is_in_parts(report) and "1e-06 is missing" in report.findings[0].message


@pytest.mark.parametrize("rows", [slice(300, 340), slice(64, -64)])
def test_a_slip_under_the_limit_is_found_in_rows_outside_the_sample(rows):
    case = wb.case(softmax, wb.tensor((640, 512), "bfloat16"), data="normal")
    outputs = softmax(case.inputs[0])
    outputs[rows] *= 1.015
    assert wb.judge(case, wb.round_to(outputs, "bfloat16")).failed


def test_overflows_are_counted_in_the_whole_and_blamed_for_nothing():
    x = normals((640, 512))[0].astype("f2") * 100
    with np.errstate(over="ignore"):
        case, outputs = wb.case(lambda x: x * x, x), x * x
    count = (x.astype(float) ** 2 > 65504).sum()
    assert wb.judge(case, outputs).findings[0].message.startswith(f"{count:,} element(s) do not")
    outputs[300, 200] = 1
    assert "At least 1 of 327,680 elements are wrong. Worst at axis0=300 axis1=200" in str(
        wb.judge(case, outputs)
    )


def test_a_quantisers_wrong_scale_is_not_blamed_on_its_ties():
    def quantise(x):
        scales = np.abs(x).max(-1, keepdims=True) / 127
        return np.round(x / scales).astype(np.int8), scales

    (x,) = normals((640, 512), dtype="float16")
    codes, scales = quantise(x.astype("f4"))
    scales[300] *= 1.1
    report = wb.judge(wb.case(quantise, x), (codes, scales))
    assert report.failed and "of output 1" in report.summary and "axis0=300" in report.summary


def test_a_race_is_found_where_it_is():
    runs = []

    def kernel(x):
        runs.append(y := softmax(x))
        y[200, 5] *= len(runs)
        return y

    report = wb.check(wb.case(softmax, (ROWS, WIDTH)), here(kernel))
    assert report.findings[0].kind == "nondeterministic" and "axis0=200 axis1=5" in str(report)


def test_a_layer_and_a_scaled_format_are_judged_in_parts():
    report = wb.check(wb.case("Softmax", (ROWS, WIDTH), axis=1), precision="fp16s", pack=8)
    assert (report.verdict, is_in_parts(report)) == ("pass", True)

    def kernel(x, w):
        blocks = w.reshape(len(w), -1, 34)
        scales = blocks[..., :2].copy().view(np.float16).astype(np.float32)
        return x @ (blocks[..., 2:].view(np.int8) * scales).reshape(len(w), -1).T

    case = wb.case(lambda x, w: x @ w.T, (1, 256), wb.tensor((4096, 256), "q8_0"))
    report = wb.check(case, here(kernel))
    assert (report.verdict, is_in_parts(report)) == ("pass", True), report


def test_a_large_report_is_saved_and_drawn(tmp_path):
    case = wb.case(softmax, (ROWS, WIDTH))
    report = wb.check(case, here(changed(softmax, lambda y: y[200, 5:6].fill(1))))
    wb.save(report, tmp_path / "large.wb")
    assert wb.load(tmp_path / "large.wb").worst == report.worst > 1000
    assert wb.heatmap(report).axes


@pytest.mark.full
def test_one_wrong_element_in_a_hundred_million():
    x = np.random.default_rng(0).standard_normal((10_000, 10_000), np.float32)
    case, outputs = wb.case(lambda x: 3 * x, x), 3 * x
    outputs[7_777, 1_234] *= 1 + 2**-19
    report = wb.judge(case, outputs)
    assert report.verdict == "fail" and "axis0=7777 axis1=1234" in report.summary


def test_work_that_cannot_fit_is_refused_with_a_size_that_would(monkeypatch):
    monkeypatch.setattr("workbench.room.free_bytes", lambda: 2**30)
    with pytest.raises(wb.WorkbenchError, match=r"1 GiB is free.*With \(585, 32768\) in place of"):
        wb.case(softmax, (32768, 32768))
    with pytest.raises(wb.WorkbenchError, match="in place of"):
        wb.case("ReLU", (32768, 32768))
    case = wb.case("Convolution", (1, 512, 512), num_output=256, kernel_w=3)
    with pytest.raises(wb.WorkbenchError, match=r"in place of \(1, 512, 512\)"):
        wb.check(case)


def test_the_losses_of_labelled_rows_are_judged_in_parts():
    def losses(x, labels):
        shifted = x - x.max(-1, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        return -logs[np.arange(len(x)), labels]

    def wrong(x, labels):
        return losses(x, np.where(np.arange(ROWS) == 201, 0, labels))

    labels = np.random.default_rng(0).integers(1, WIDTH, ROWS)
    case = wb.case(losses, *normals((ROWS, WIDTH)), labels)
    right, faulty = (wb.check(case, here(each)) for each in (losses, wrong))
    assert right.verdict == "pass" and is_in_parts(right), right
    assert faulty.failed and "axis0=201" in faulty.summary, faulty
