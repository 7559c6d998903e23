"""A named axis that is stretched far beyond what a case can hold."""

import numpy as np
import pytest

import workbench as wb


def doubled(x, w):
    return 2 * x + w


CASE = wb.case(doubled, wb.tensor("B N"), wb.tensor("N"), sizes={"B": 4, "N": 8})


def here(kernel):
    return wb.backend(kernel, isolate=False, contiguous=True)


def test_the_kernel_gets_the_whole_size_and_the_report_says_what_was_compared():
    lengths = []

    def kernel(x, w):
        lengths.append(len(x))
        return doubled(x, w)

    report = wb.check(CASE, here(kernel), probe=False, stretch={"B": 100_000})
    assert report.verdict == "pass" and lengths[-1] == 100_000
    assert "At B=100,000, 64 rows were compared" in str(report)
    assert "stretch={'B': 100000}" in report.replay.replace('"', "'")


def test_a_grid_that_ends_early_is_found():
    def kernel(x, w):
        y = np.zeros_like(x)
        y[:65_535] = doubled(x[:65_535], w)
        return y

    assert wb.assert_matches(here(kernel), doubled, *CASE.inputs).verdict == "pass"
    report = wb.check(CASE, here(kernel), probe=False, stretch={"B": 100_000})
    assert report.verdict == "fail" and "rows that were compared are wrong" in str(report)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x - x.mean(0),
        lambda x: x + np.arange(len(x))[:, None],
        lambda x: x.sum(0),
    ],
)
def test_rows_that_are_not_independent_are_refused(reference):
    case = wb.case(reference, wb.tensor("B 8"), sizes={"B": 4})
    with pytest.raises(wb.WorkbenchError, match="B cannot be stretched"):
        wb.check(case, here(reference), stretch={"B": 1000})


@pytest.mark.parametrize(
    ("stretch", "words"),
    [({"C": 1000}, "Unknown axis 'C'"), (1000, "one named axis"), ({"B": 2**45}, "it would fit")],
)
def test_a_bad_stretch_is_named(stretch, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.check(CASE, here(doubled), stretch=stretch)


@pytest.mark.full
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_an_offset_that_wraps_at_two_to_the_31(index):
    def kernel(x):
        y, flat, width = np.empty_like(x), x.ravel(), x.shape[1]
        for row, offset in enumerate(np.arange(len(x), dtype=index) * index(width)):
            y[row] = flat[int(offset) :][:width] // 2
        return y

    case = wb.case(lambda x: x // 2, wb.tensor("B 16384", "uint8"), sizes={"B": 2})
    report = wb.check(case, kernel, probe=False, stretch={"B": 2**17 + 16})
    assert report.failed == (index == np.int32)
    words = "from B=131,072 on are wrong, where an offset passes 2³¹ elements"
    assert (words if report.failed else "around 131072") in str(report)


@pytest.mark.full
@pytest.mark.parametrize("wide", [False, True])
def test_a_triton_norm_whose_row_offset_has_32_bits(wide):
    torch, triton = map(pytest.importorskip, ("torch", "triton"))
    if not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    import triton.language as tl

    @triton.jit
    def norm(x, y, stride, width, block: tl.constexpr, wide: tl.constexpr):
        row, columns = tl.program_id(0), tl.arange(0, block)
        start = row.to(tl.int64) * stride if wide else row * stride
        values = tl.load(x + start + columns, columns < width, 0).to(tl.float32)
        factor = tl.rsqrt(tl.sum(values * values) / width + 1e-5)
        tl.store(y + start + columns, values * factor, columns < width)

    def kernel(x):
        y, width = torch.empty_like(x), x.shape[1]
        norm[(len(x),)](x, y, x.stride(0), width, triton.next_power_of_2(width), wide)
        return y

    def reference(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)

    case = wb.case(reference, wb.tensor("B 256", "bfloat16", device="cuda"), sizes={"B": 64})
    report = wb.check(case, wb.backend(kernel, contiguous=True), stretch={"B": 2**23 + 16})
    print(report)
    assert report.verdict == "pass" if wide else "in 64 bits" in report.findings[0].message


def test_a_kernel_that_refuses_the_size_is_skipped():
    def kernel(x, w):
        assert len(x) < 50_000, "too many rows"
        return doubled(x, w)

    report = wb.check(CASE, here(kernel), probe=False, stretch={"B": 100_000})
    assert report.verdict == "skip" and "too many rows" in report.findings[0].message
