"""Layers that only move data: exact at every option, and faults in them are seen."""

import itertools

import numpy as np
import pytest

import workbench as wb
from tests.layers.ncnn_causes import TRACED_IN
from workbench.files.ncnn_param import named_params, parse_line
from workbench.layers.families import borders, copies, reshaping, routing
from workbench.layers.moves import ELEMENT_TYPES
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.testcases.placement import place

RECORDS = {r.name: r for family in (routing, borders, reshaping, copies) for r in family.LAYERS}


def assert_passes(case, backend, **options):
    report = wb.check(case, backend, **options)
    assert report.verdict == "pass", report


@pytest.mark.parametrize("layer", RECORDS)
def test_padding_lanes_stay_zero(layer, kernels):
    """check poisons the inputs' padding lanes, and fails an output whose lanes are not zero."""
    for case in wb.cases(layer):
        assert_passes(case, kernels, pack=16, pad_channels=True)


@pytest.mark.parametrize("dtype", ELEMENT_TYPES[1:])
def test_integers_move_exactly(dtype, kernels):
    for layer in ("Concat", "Slice", "Crop", "Permute", "Tile", "PixelShuffle", "Reshape"):
        for case in wb.cases(layer)[:3]:
            typed = case.replace(dtype=dtype, data="large")
            assert_passes(typed, kernels, pack=4, pad_channels=True)
    padding = wb.case("Padding", (5, 2, 3), left=1, front=2, value=100, dtype=dtype)
    assert_passes(padding, kernels, pack=4, pad_channels=True)


def test_every_permutation(kernels):
    for order_type in range(24):
        case = wb.case("Permute", (16, 2, 3, 5), order_type=order_type)
        assert_passes(case, kernels, pack=16)


@pytest.mark.parametrize("layer", RECORDS)
def test_two_swapped_neighbours_fail(layer):
    def swapping(case, options):
        first, *rest = wb.run(case, "reference", precision=options.precision, pack=options.pack)
        y = first.copy()
        i = int(np.diff(y.ravel()).argmax())
        y.flat[[i, i + 1]] = y.flat[[i + 1, i]]
        return (y, *rest)

    for precision in FLOAT_PRECISIONS:
        backend = wb.backend(swapping, isolate=False)
        assert wb.check(wb.cases(layer)[0], backend, pack=4, precision=precision).verdict == "fail"


def test_a_move_may_not_be_off_by_one_ulp():
    case = wb.case("Flatten", (4, 3, 3))
    assert wb.judge(case, np.nextafter(case.inputs[0].ravel(), np.float32(9))).verdict == "fail"


@pytest.mark.parametrize(
    ("channels", "params", "pack"),
    [
        (16, {"out_elempack": 4}, 4),
        (16, {}, 1),
        (24, {"out_elempack": 16}, 8),
        (6, {"out_elempack": 16, "use_padding": 1}, 16),
    ],
)
def test_packing_takes_its_pack_from_its_parameter(channels, params, pack):
    case = wb.case("Packing", (channels, 2, 3), **params)
    assert place(case, wb.Options(pack=8)).outputs[0].pack == pack


def test_a_line_gives_the_number_of_outputs():
    assert len(wb.case_from_param("Split s 1 3 a b c d", (4,)).output_shapes) == 3
    assert wb.case_from_param("Noop n 2 1 a b c", (4,), (5,)).output_shapes == ((4,),)
    assert wb.case_from_param("Input i 0 1 a 0=9 1=9 2=3", (3, 4, 4)).output_shapes == ((3, 4, 4),)
    with pytest.raises(wb.WorkbenchError, match="outputs=3"):
        wb.case_from_param("Slice s 1 3 a b c d -23300=2,1,1", (4,))


def test_real_models_lines_are_accepted(models):
    seen = set()
    for file in models.rglob("*.param"):
        for text in file.read_text().splitlines()[2:]:
            if text.split()[:1] and (record := RECORDS.get(text.split()[0])):
                line = parse_line(text)
                p = record.resolve(named_params(record, line) | record.from_blobs(len(line.tops)))
                assert record.name == "Input" or record.arity(p) in (None, len(line.bottoms))
                seen.add(record.name)
    assert seen


@pytest.mark.parametrize(
    ("layer", "shapes", "params", "message"),
    [
        ("Reshape", [(4, 6)], {"w": 5, "h": -1}, "24 elements"),
        ("Reshape", [(4, 6)], {"w": -1, "h": -1}, "24 elements"),
        ("Reshape", [(4, 6)], {"w": 6, "c": 4}, "give w"),
        ("Reshape", [(4, 6)], {"shape_expr": "0w,0h"}, "shape_expr"),
        ("Reshape", [(4, 6)], {"w": -1, "permute": 1}, "permute=1"),
        ("Crop", [(4, 6)], {"starts_expr": "0w", "ends_expr": "0w"}, "starts_expr"),
        ("Crop", [(4, 6), (6,)], {"woffset": -233}, "woffset=-233"),
        ("Crop", [(4, 6)], {"outw": 2}, "outh=-233 keeps"),
        ("Crop", [(4, 6), (4, 6)], {"woffset": 1}, "1 to 7 along w"),
        ("Crop", [(4, 6)], {"starts": (1,), "ends": (2,)}, "one value for each"),
        ("Padding", [(4, 6)], {"top": 4, "type": 2}, "narrower than h=4"),
        ("Padding", [(4, 6)], {"front": 1}, "front=1"),
        ("Padding", [(4, 2, 2)], {"per_channel_pad_data_size": 3}, "4 channels"),
        ("Padding", [(4,)], {"value": -1, "dtype": "uint8"}, "dtype='uint8'"),
        ("Concat", [(4, 6), (4, 5)], {}, "must agree"),
        ("Slice", [(4,)], {"slices": (3, 2)}, "fit in 4"),
        ("Permute", [(4, 6)], {"order_type": 2}, "0 to 1"),
        ("ShuffleChannel", [(4, 2, 2)], {"group": 3}, "group=3"),
        ("PixelShuffle", [(6, 2, 2)], {"upscale_factor": 2}, "upscale_factor=2"),
        ("ExpandDims", [(4, 6)], {"axes": (0, 0)}, "different axes"),
        ("Tile", [(4,)], {"tiles": 2, "repeats": (2,)}, "either"),
        ("MemoryData", [], {"w": 2, "c": 2}, "h=0"),
        ("Packing", [(4,)], {"cast_type_to": 2}, "cast_type_to=2"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(layer, shapes, params, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.case(layer, *shapes, **params)


def test_every_permutation_agrees_with_ncnn():
    pytest.importorskip("ncnn")
    for shape, count in (((2, 3, 4, 5), 24), ((3, 4, 5), 6)):
        for order_type, pack in itertools.product(range(count), (1, 8)):
            case = wb.case("Permute", shape, order_type=order_type)
            assert_passes(case, "ncnn", pack=pack, memory=None)


def test_ncnns_slice_that_leaves_a_rest_is_found():
    if pytest.importorskip("ncnn").__version__ != TRACED_IN:
        pytest.skip(f"the fault was traced in ncnn {TRACED_IN}")
    case = wb.case("Slice", np.arange(6.0).reshape(1, 2, 3), slices=(1, 1), axis=2)
    report = wb.check(case, "ncnn")
    if "x86" not in wb.check(case, "numba").ran.device:
        pytest.skip("the fault is in ncnn's x86 layer")
    assert report.verdict == "fail"
    assert [y.ravel().tolist() for y in report.expected] == [[0, 3], [1, 4]]


def test_ncnns_vulkan_permute_across_a_gap_is_found():
    """permute_pack4.comp builds a flat index with cstep, and takes it apart with w * h.

    In fp16 these differ when w * h is odd: the values 0 to 11 give 0 1 2 4 5 6 8 9 10 0 0 0.
    """
    if pytest.importorskip("ncnn").__version__ != TRACED_IN:
        pytest.skip(f"the fault was traced in ncnn {TRACED_IN}")
    odd, even = (
        wb.check(wb.case("Permute", shape, order_type=1), "ncnn-vulkan", pack=4, precision="fp16s")
        for shape in ((4, 1, 3), (4, 2, 3))
    )
    if odd.verdict == "skip":
        pytest.skip(odd.findings[0].message)
    assert (odd.verdict, even.verdict) == ("fail", "pass")
