"""What other engines' OpenCL kernels need: images, launches, offsets, zero lanes and `half`."""

import os

import numpy as np
import pytest

import workbench as wb


@pytest.fixture
def checked(opencl):
    def check(case, source, name=None, options=(), **keywords):
        kernel = wb.backend(wb.opencl_kernel(source, name, **keywords), device=opencl.device)
        return wb.check(case, kernel, **dict(options))

    return check


SCALE = wb.case("Scale", (13, 3, 5))
PACKED = {"pack": 4, "pad_channels": True}
IMAGES = """kernel void f(read_only image2d_t x, read_only image2d_t scales, write_only image2d_t y, int w) {
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(y, at, read_imagef(x, at) * read_imagef(scales, (int2)(at.x / w, 0)));
}"""


def images(k):
    scales = np.pad(k.weights["scale_data"], (0, -k.x.c % 4)).reshape(1, -1, 4)
    return [k.image(k.x), k.image(scales), k.image(k.y), k.x.w]


# OpenCL lets a write to an image of halves truncate, and NVIDIA's does.
@pytest.mark.parametrize(
    "precision", ["fp32", wb.Precision(storage="float16", rounding="truncate")], ids=str
)
def test_images_hold_blocks_side_by_side(checked, precision):
    call = {"options": PACKED | {"precision": precision}, "args": images, "padding": "zero"}
    assert checked(SCALE, IMAGES, global_size=(20, 3), **call).verdict == "pass"
    report = checked(SCALE, IMAGES, global_size=(20, 2), **call)
    assert "65 of 195 elements still hold the fill" in str(report), report


def test_an_image_and_a_buffer_are_not_taken_for_each_other(checked):
    report = checked(SCALE, IMAGES, options=PACKED, args=lambda k: [k.x, k.x, k.y, 5])
    assert report.findings[0].kind == "crash" and "pass k.image(k.x)" in str(report)
    assert "needs pack=4" in str(checked(SCALE, IMAGES, args=images))


def test_zero_lanes_and_no_gaps_are_promises_that_a_kernel_can_ask_for(checked):
    source = """kernel void f(global const half *x, global half *y, int area, int blocks) {
        float4 sum = 0;
        for (int b = 0; b < blocks; b++) sum += vload_half4(b * area + get_global_id(0), x);
        vstore_half4((float4)(sum.x + sum.y + sum.z + sum.w, 0, 0, 0), get_global_id(0), y);
    }"""
    case = wb.case("Sum", (13, 3, 5), reference=lambda x: x.sum(0, keepdims=True))
    call = {"options": PACKED | {"precision": "fp16s"}, "args": lambda k: [k.x, k.y, 15, 4]}
    assert checked(case, source, padding="zero", gaps=False, **call).verdict == "pass"
    assert checked(case, source, gaps=False, **call).findings[0].kind == "stale_memory"
    assert checked(case, source, padding="zero", **call).failed


TWO = """kernel void total(global const char *x, ulong offset, ulong row, int n, global float *sums) {
    global const float *own = (global const float *)(x + offset + get_global_id(0) * row);
    float sum = 0;
    for (int i = 0; i < n; i++) sum += own[i];
    sums[get_global_id(0)] = sum;
}
kernel void center(global const float *x, int skip, global const float *sums, global float *y, int n) {
    const int i = get_global_id(0);
    y[i] = x[skip + i] - sums[i / n] / n;
}"""


def test_several_launches_share_scratch_memory_and_offsets(checked):
    def launches(k):
        sums, n = k.scratch(k.x.c), k.x.w
        return [
            k.launch(
                "total", [*k.offset(k.x, 48), k.x.byte_strides[0], n, sums], global_size=k.x.c
            ),
            k.launch("center", [k.x, 12, sums, k.y, n], global_size=k.y.numel),
        ]

    case = wb.case(lambda x: x - x.mean(-1, keepdims=True), (3, 21))
    assert checked(case, TWO, args=launches).verdict == "pass"
    assert checked(case, TWO, args=lambda k: launches(k)[::-1]).findings[0].kind == "stale_memory"
    assert checked(case, TWO.replace(" + offset", ""), args=launches).failed


HALF = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
kernel void wide(global float *x) { x[get_global_id(0)] = fmax(x[get_global_id(0)], 0.0f); }
kernel void narrow(global half *x) {
    const half4 v = vload4(get_global_id(0), x);
    vstore4(convert_half4(convert_float4(fmax(mad(v, (half4)1, (half4)0), (half)0))), get_global_id(0), x);
}"""
RELU = wb.case("ReLU", (32,))


def test_half_runs_on_any_device(checked):
    call = {"options": {"precision": "fp16a"}, "args": lambda k: [k.x], "global_size": 8}
    report = checked(RELU, HALF, "narrow", **call)
    assert report.verdict == "pass", report
    report = checked(RELU, HALF.replace("mad(v", "mad(w"), "narrow", **call)
    assert "kernel.cl:5:" in report.log and report.log.count("error:") == 1, report.log


@pytest.mark.full
def test_a_file_builds_though_another_kernel_needs_more_of_half(checked):
    source = HALF + "\nkernel void rare(global half4 *x) { x[0] = shuffle(x[1], (ushort4)0); }"
    assert checked(RELU, source, "wide", args=lambda k: [k.x], global_size=32).verdict == "pass"


@pytest.mark.full
def test_a_file_and_its_headers_are_followed(checked, tmp_path):
    (folder := tmp_path / "headers").mkdir()
    file, verdicts = tmp_path / "relu.cl", []
    file.write_text(
        '#include "low.h"\n'
        "kernel void f(global float8 *x) { x[get_global_id(0)] = fmax(x[get_global_id(0)], LOW); }"
    )
    for low in (1, 0):
        (folder / "low.h").write_text(f"#define LOW {low}.0f")
        os.utime(folder / "low.h", (low + 1, low + 1))
        report = checked(RELU, file, args=lambda k: [k.x], global_size=4, include=folder)
        verdicts.append(report.verdict)
    assert verdicts == ["fail", "pass"]


def test_a_block_format_comes_as_its_bytes(checked):
    source = """#pragma OPENCL EXTENSION cl_khr_fp16 : enable
    typedef struct { half d; uchar q[16]; } Block;
    kernel void f(global const char *w, ulong offset, ulong row, global float *y) {
        const int i = get_global_id(0), r = get_global_id(1);
        global const Block *b = (global const Block *)(w + offset + r * row) + i / 32;
        y[r * 64 + i] = (float)b->d * ((b->q[i % 16] >> i % 32 / 16 * 4 & 15) - 8);
    }"""
    case = wb.case(lambda w: w * 1, wb.tensor((3, 64), "q4_0"))
    report = checked(case, source, args=lambda k: [*k.offset(k.x, 18), k.x.byte_strides[0], k.y])
    assert report.verdict == "pass", report


def test_an_image_of_floats_is_not_given_bfloat16(checked):
    report = checked(SCALE, IMAGES, options=PACKED | {"precision": "bf16s"}, args=images)
    assert report.verdict == "skip" and "is bfloat16" in str(report), report


def test_an_image_can_pass_from_one_launch_to_the_next(checked):
    def launches(k):
        (x, scales, y, w), between = images(k), k.image(k.scratch(k.y))
        ones = k.image(np.ones((1, 4, 4)))
        return [k.launch("f", [x, scales, between, w]), k.launch("f", [between, ones, y, w])]

    call = {"options": PACKED, "global_size": (20, 3), "padding": "zero"}
    assert checked(SCALE, IMAGES, args=launches, **call).verdict == "pass"
    assert checked(SCALE, IMAGES, args=lambda k: launches(k)[1:], **call).failed


def test_a_kernel_that_adds_to_its_output_can_have_it_cleared(checked):
    source = """kernel void f(global const int *x, global int *y, int skip) {
        atomic_add(y + skip / 4, x[get_global_id(0)]);
    }"""
    case = wb.case(lambda x: x.sum(keepdims=True, dtype="int32"), np.arange(30, dtype="int32"))

    def report(output):
        return checked(case, source, args=lambda k: [k.x, *k.offset(output(k), 8)], global_size=30)

    assert report(lambda k: k.zeroed(k.y)).verdict == "pass"
    assert report(lambda k: k.y).findings[0].kind == "stale_memory"
    assert "takes an output or k.scratch" in str(report(lambda k: k.zeroed(k.x)))


@pytest.mark.full
def test_what_a_device_cannot_do_with_half_is_not_the_kernels_fault(checked):
    call = {"options": {"precision": "fp16a"}, "args": lambda k: [k.x], "global_size": 8}
    report = checked(RELU, HALF.replace("mad(v", "mad(ldexp(v, 0)"), "narrow", **call)
    assert report.verdict == "pass" or "its emulation lacks ldexp" in str(report), report
    call["options"]["memory"] = "oclgrind"
    report = checked(RELU, HALF, "narrow", **call)
    assert report.verdict in ("pass", "skip"), report
