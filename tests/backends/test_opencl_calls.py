"""What `args` and the sizes give is converted, or refused by name. It is never taken for a fault."""

import numpy as np
import pytest

import workbench as wb

CASE = wb.case("Mine", (12,), reference=lambda x: x * 3)
SOURCE = """
typedef float real;
typedef ushort2 pair;
typedef struct { int n; float gain; } Both;
#define SCALE(name, given, gain) kernel void name(global float *x, given) { x[get_global_id(0)] *= gain; }
SCALE(by_float, float a, a)
SCALE(by_int, int a, a)
SCALE(by_uchar, uchar a, a)
SCALE(by_ulong, ulong a, a)
SCALE(by_real, real a, a)
SCALE(by_pair, pair a, a.x + a.y)
SCALE(by_float3, float3 a, a.x * a.z)
SCALE(by_struct, Both a, a.n * a.gain)
SCALE(by_table, global const int *a, a[1])
SCALE(by_reals, global const real *a, a[1])
SCALE(by_local, local float *a, 3)
__attribute__((reqd_work_group_size(4, 1, 1))) SCALE(by_fours, int a, a)
kernel void unused(void) {}
"""


@pytest.fixture
def checked(opencl):
    def check(name, value, global_size=12, **keywords):
        def args(k):
            return [k.x, value(k) if callable(value) else value]

        kernel = wb.opencl_kernel(SOURCE, f"by_{name}", args, global_size=global_size, **keywords)
        return wb.check(CASE, wb.backend(kernel, device=opencl.device))

    return check


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("float", 3),
        ("float", np.int32(3)),
        ("float", np.float64(3)),
        ("float", np.array(3)),
        ("int", 3.0),
        ("int", np.float32(3)),
        ("int", np.int64(3)),
        ("uchar", 3),
        ("ulong", 3),
        ("real", 3),
        ("pair", (1.0, 2)),
        ("float3", [1, 7, 3]),
        ("struct", (2, 1.5)),
        ("table", np.int32([1, 3])),
        ("local", lambda k: k.local(16)),
    ],
)
def test_a_number_takes_the_type_that_the_kernel_declares(checked, name, value):
    report = checked(name, value)
    assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("int", 2.5, "is int, but args gives 2.5, which is not a whole number"),
        ("int", float("nan"), "not a whole number"),
        ("int", 2**31, "out of its range"),
        ("uchar", -1, "out of its range"),
        ("pair", (1, -2), "out of its range"),
        ("float", "3", "not a number"),
        ("float", None, "not a number"),
        ("float3", 3.0, "gives 1 number(s)"),
        ("ulong", lambda k: k.x, "gives a buffer"),
        ("table", np.int64(3), "not a tensor or an array"),
        ("table", np.array([1, 3]), "is int64: use .astype('int32')"),
        ("table", lambda k: k.local(16), "gives k.local()"),
        ("local", lambda k: k.x, "pass k.local(nbytes)"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(checked, name, value, words):
    (finding,) = checked(name, value).findings
    assert f"argument 1 of by_{name}, a, is" in finding.message and words in finding.message


def test_a_typedef_does_not_hide_what_a_buffer_should_hold(checked):
    report = checked("reals", np.float16([1, 3]))
    assert report.verdict == "skip" and "is float16" in report.findings[0].message


@pytest.mark.parametrize(
    ("name", "keywords", "words"),
    [
        ("int", {"local_size": 5}, "does not divide global_size=(12,). Change it; or round"),
        ("int", {"local_size": (4, 1)}, "needs as many axes as global_size=(12,)"),
        ("int", {"local_size": 1 << 20, "global_size": 1 << 20}, "work-groups of 1,048,576"),
        ("int", {"local_size": 0}, "local_size=0 must be"),
        ("int", {"global_size": 11.5}, "global_size=11.5 must be"),
        ("int", {"global_size": (12, 0)}, "global_size=(12, 0) must be"),
        ("int", {"global_size": (12, 1, 1, 1)}, "one to three"),
        ("int", {"global_size": "12"}, "whole numbers"),
        ("int", {"build_options": 3}, "build_options=3 must be"),
        ("fours", {"local_size": 6}, "reqd_work_group_size, (4, 1, 1)"),
    ],
)
def test_a_launch_that_cannot_be_made_says_why(checked, name, keywords, words):
    assert words in checked(name, 3, **keywords).findings[0].message


def test_too_much_local_memory_is_named(checked):
    assert "bytes of local memory" in str(checked("local", lambda k: k.local(1 << 30)))


def test_a_wild_address_does_not_spoil_the_next_kernel(checked, opencl):
    source = "kernel void f(global float *x, long far) { x[far] = 1; }"
    wild = wb.opencl_kernel(source, args=lambda k: [k.x, 1 << 44], global_size=1)
    assert (
        wb.check(CASE, wb.backend(wild, device=opencl.device)).findings[0].kind == "out_of_bounds"
    )
    assert checked("int", 3).verdict == "pass"
