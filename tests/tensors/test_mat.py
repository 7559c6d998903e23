"""Mat, alone and against the ncnn wheel's."""

import itertools
import math
from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from workbench.options import PACKS
from workbench.tensors.mat import DTYPES

SHAPES = [(16,), (13,), (24, 5), (3, 3, 3), (16, 3, 5), (12, 2, 3, 3), (5, 1, 2, 3)]


def counting(shape, dtype="float32"):
    return (np.arange(math.prod(shape)) % 127 + 1).reshape(shape).astype(dtype)


@pytest.fixture(scope="module")
def ncnn():
    return pytest.importorskip("ncnn")


def theirs(ncnn, x):
    return ncnn.Mat(x).clone()


@pytest.mark.parametrize("dtype", DTYPES)
def test_arrays_come_back_unchanged(dtype):
    for shape, pack, padded in itertools.product(SHAPES, PACKS, (False, True)):
        x = counting(shape, dtype)
        mat = wb.Mat.from_array(x, pack=pack, pad_channels=padded)
        assert mat.to_array().dtype == dtype
        np.testing.assert_array_equal(mat.to_array(), x)
        assert np.count_nonzero(mat.data) == x.size  # gaps and padding lanes are zero
        assert mat.data.nbytes == mat.total() * mat.elemsize
        assert mat.data.ctypes.data % 64 == 0


def test_memory_by_hand():
    x = counting((3, 1, 2))
    assert wb.Mat.from_array(x).data.tolist() == [1, 2, 0, 0, 3, 4, 0, 0, 5, 6, 0, 0]
    assert wb.Mat.from_array(x, pack=4).elempack == 1
    assert wb.Mat.from_array(x, pack=4, pad_channels=True).data.tolist() == [1, 3, 5, 0, 2, 4, 6, 0]
    assert (wb.Mat((13,)).cstep, wb.Mat((8, 3), pack=4).cstep) == (13, 6)


def test_sizes_are_ncnns(ncnn):
    for shape, pack, dtype in itertools.product(SHAPES, (1, 4, 8), ("float32", "float16", "int8")):
        ours = wb.Mat(shape, dtype, pack)
        other = ncnn.convert_packing(theirs(ncnn, counting(shape, dtype)), ours.elempack)
        # Recent wheels round cstep up below three dimensions too, where nothing steps by it.
        names = ["dims", "w", "h", "d", "c", "elempack", "elemsize"] + ["cstep"] * (len(shape) > 2)
        assert [getattr(ours, n) for n in names] == [getattr(other, n) for n in names]


def test_packed_memory_is_ncnns(ncnn):
    for shape in SHAPES:
        ours = wb.Mat.from_array(counting(shape), pack=8)
        other = ncnn.convert_packing(theirs(ncnn, counting(shape)), ours.elempack)
        lanes = ours.data.reshape(ours.c, ours.cstep, -1)[:, : ours.w * ours.h * ours.d]
        indices = np.flatnonzero(ours.data)
        assert [other[int(i)] for i in indices] == lanes.ravel().tolist()


def test_views_share_memory():
    x = counting((2, 3, 3, 5))
    mat = wb.Mat.from_array(x)
    for q, z, y in itertools.product(range(2), range(3), range(3)):
        np.testing.assert_array_equal(mat.channel(q), x[q])
        np.testing.assert_array_equal(mat.channel(q).depth(z), x[q, z])
        np.testing.assert_array_equal(mat.channel(q).depth(z).row(y), x[q, z, y])
    mat.channel(1).depth(2).row(1).fill(-1)
    x[1, 2, 1] = -1
    np.testing.assert_array_equal(mat, x)


def test_a_packed_channel_holds_a_pack_of_channels():
    x = counting((8, 2, 3))
    row = wb.Mat.from_array(x, pack=4).channel(1).row(1)
    np.testing.assert_array_equal(row.data.reshape(3, 4), x[4:, 1].T)


def test_views_are_ncnns(ncnn):
    x = counting((2, 3, 3, 5))
    ours, other = wb.Mat.from_array(x), theirs(ncnn, x)
    assert ours.channel(1).cstep == other.channel(1).cstep
    np.testing.assert_array_equal(ours.channel(1).depth(2), np.array(other.channel(1).depth(2)))


def test_a_clone_is_aligned_and_its_own():
    view = wb.Mat.from_array(counting((2, 3, 3, 5))).channel(1)
    clone = view.clone()
    assert (view.cstep, clone.cstep) == (15, 16)
    assert not np.shares_memory(view.data, clone.data)
    np.testing.assert_array_equal(clone, view)


def test_create_like():
    mat = wb.Mat.from_array(counting((6, 3, 3), "float16"), pack=4, pad_channels=True)
    like = wb.Mat.create_like(mat)
    assert like.layout == mat.layout
    assert not like.data.any()


@pytest.mark.parametrize(
    ("old", "new", "pack", "shares"),
    [
        ((24,), (4, 6), 1, True),
        ((24,), (3, 2, 4), 1, True),
        ((24,), (4, 2, 3), 1, False),
        ((3, 2, 4), (24,), 1, True),
        ((4, 2, 3), (4, 6), 1, False),
        ((4, 2, 3), (4, 3, 1, 2), 1, True),
        ((3, 2, 4), (2, 3, 4), 1, True),
        ((4, 2, 3), (2, 3, 4), 1, False),
        ((8, 2, 3), (8, 6), 4, True),
        ((8, 2, 3), (4, 12), 4, False),
    ],
)
def test_reshape_shares_unless_it_realigns(old, new, pack, shares):
    mat = wb.Mat.from_array(counting(old), pack=pack)
    reshaped = mat.reshape(*new)
    np.testing.assert_array_equal(reshaped, counting(new))
    assert reshaped.layout == wb.Mat(new, pack=pack).layout
    assert np.shares_memory(mat.data, reshaped.data) == shares


def test_reshape_shares_where_ncnns_does(ncnn):
    shapes = [(24,), (4, 6), (3, 2, 4), (4, 2, 3), (4, 3, 1, 2), (2, 3, 4), (2, 2, 3, 2)]
    for old, new in itertools.product(shapes, shapes):
        ours, other = wb.Mat.from_array(counting(old)), theirs(ncnn, counting(old))
        reshaped, expected = ours.reshape(new), other.reshape(*new[::-1])
        ours.fill(-1)
        other.fill(-1.0)
        np.testing.assert_array_equal(reshaped, np.array(expected))


def test_from_float16_reads_every_pattern():
    bits = np.arange(2**16)
    exponent, fraction = bits >> 10 & 31, bits & 1023
    size = np.where(exponent, 1024 + fraction, 2 * fraction) * 2.0 ** (exponent - 25)
    size = np.where(exponent == 31, np.where(fraction, np.nan, np.inf), size)
    for data in (bits.astype(np.uint16), bits.astype("<u2").tobytes()):
        mat = wb.Mat.from_float16(data)
        assert mat.dtype == np.float32
        np.testing.assert_array_equal(mat, np.where(bits >> 15, -size, size))


def test_the_truncating_cast_drops_low_bits():
    normal = np.arange(0x0400, 0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    nearly_next = (normal.view(np.uint32) | 0x1FFF).view(np.float32)
    np.testing.assert_array_equal(wb.round_to(nearly_next, "float16", "truncate"), normal)
    assert wb.round_to([6e-5, 65536], "float16", "truncate").tolist() == [0, np.inf]


@pytest.mark.parametrize(
    ("mean", "norm"), [([1, 2, 3, 4], None), (None, [2, 4, 8, 1]), ([1, 2, 3, 4], [0.5, 2, 4, 8])]
)
def test_normalize_is_ncnns(ncnn, mean, norm):
    x = counting((4, 3, 3))
    ours, other = wb.Mat.from_array(x, pack=4), theirs(ncnn, x)
    ours.normalize(mean, norm)
    other.substract_mean_normalize(mean or [], norm or [])
    np.testing.assert_array_equal(ours, np.array(other))


def test_normalize_keeps_padding_lanes_zero():
    mat = wb.Mat((3, 1, 1), ml_dtypes.bfloat16, 4, pad_channels=True)
    mat.normalize(mean=[1, 2, 3])
    assert mat.data.tolist() == [-1, -2, -3, 0] + [0] * 4  # and the gap


def test_ncnns_helpers_are_these_layers(ncnn):
    x, deep = wb.case("Noop", (3, 5, 7)).inputs[0].copy(), counting((2, 4, 5, 6))
    mat, sides = theirs(ncnn, x), {"top": 1, "bottom": 2, "left": 3, "right": 0}
    cut = {"hoffset": 1, "hoffset2": 2, "woffset": 3, "outw": -233, "outh": -233, "outc": -233}
    pairs = [
        (ncnn.flatten(mat), wb.case("Flatten", x)),
        (ncnn.copy_cut_border(mat, 1, 2, 3, 0), wb.case("Crop", x, **cut)),
    ]
    for kind in range(3):
        border, fill = ncnn.BorderType(kind), {"type": kind, "value": 0.5}
        pairs += [
            (
                ncnn.copy_make_border(mat, 1, 2, 3, 0, border, 0.5),
                wb.case("Padding", x, **sides, **fill),
            ),
            (
                ncnn.copy_make_border_3d(theirs(ncnn, deep), 1, 2, 3, 0, 2, 1, kind, 0.5),
                wb.case("Padding", deep, **sides, front=2, behind=1, **fill),
            ),
        ]
    for kind, name in enumerate(("nearest", "bilinear", "bicubic"), 1):
        case = wb.case("Interp", x, resize_type=kind, output_width=9, output_height=8)
        pairs.append((getattr(ncnn, f"resize_{name}")(mat, 9, 8), case))
    for output, case in pairs:
        report = wb.judge(case, np.array(output))
        assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.Mat((1, 2, 3, 4, 5)), "1 to 4 dimensions"),
        (lambda: wb.Mat((0, 2)), "1 or more"),
        (lambda: wb.Mat((4,), pack=3), "pack=3"),
        (lambda: wb.Mat((4,), "float64"), "dtype='float64'"),
        (lambda: wb.Mat.from_array([2**40]), "int32 cannot hold"),
        (lambda: wb.Mat.from_float16([1.0]), "float64"),
        (lambda: wb.Mat.create_like(np.zeros(3)), "must be a Mat"),
        (lambda: wb.Mat((4, 2)).reshape(3, 3), "sizes differ"),
        (lambda: wb.Mat((4, 2)).channel(0), "no channels"),
        (lambda: wb.Mat((8, 2, 2), pack=4).channel(2), "q=2"),
        (lambda: wb.Mat((4,), "int8").fill(0.5), "int8 cannot hold"),
        (lambda: wb.Mat((3, 2, 2)).normalize(mean=[1, 2]), "3 value"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()


def starved(kernel):
    return wb.check(wb.case("Flatten", (4, 2, 3)), wb.backend(kernel, isolate=False), memory="oom")


def test_a_kernel_that_lets_memory_errors_through_passes():
    report = starved(lambda case, options: wb.Mat.from_array(case.inputs[0]).reshape(24).clone())
    assert report.verdict == "pass", report
    assert "3 allocations" in report.notes[-1]


def test_a_kernel_that_swallows_a_memory_error_fails():
    def swallowing(case, options):
        y = np.zeros(24, np.float32)
        with suppress(MemoryError):
            y = wb.Mat.from_array(case.inputs[0]).reshape(24).to_array()
        return y

    report = starved(swallowing)
    assert (report.verdict, report.findings[0].kind) == ("fail", "out_of_memory")
    assert "ignores it" in report.findings[0].message


def test_a_kernel_that_leaks_a_view_of_a_mat_fails():
    held = []

    def leaking(case, options):
        mat = wb.Mat.from_array(case.inputs[0])
        held.append(mat.channel(0))
        y = mat.reshape(24).to_array()
        held.pop()
        return y

    report = starved(leaking)
    assert (report.verdict, report.findings[0].kind) == ("fail", "out_of_memory")
    assert "leaks a Mat of (4, 2, 3)" in report.findings[0].message


@pytest.mark.parametrize("layer", ["Concat", "Slice", "Padding", "CopyBuffer"])
def test_built_in_kernels_end_cleanly_without_memory(layer, kernels):
    report = wb.check(wb.cases(layer)[0], kernels, pack=16, memory="oom")
    assert report.verdict == "pass", report
    assert "made to fail" in report.notes[-1]
