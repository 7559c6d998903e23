import numpy as np
import pytest

import workbench as wb

CASE = wb.case(lambda x: x * 6 + 5, (2, 3, 5))
SOURCE = """#version 450
layout(constant_id = 0) const float gain = 1;
layout(constant_id = 7) const bool is_on = false;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 2) uniform Table { vec4 table; };
layout(binding = 3) readonly buffer Unused { float unused[]; };
layout(set = 1, binding = 0) buffer Y { float y[]; };
layout(push_constant) uniform P { uint n; ivec3 three; float two[2]; } p;
void main() {
    const uint i = gl_GlobalInvocationID.x;
    if (i < p.n && is_on) y[i] = x[i] * gain * p.three.z + p.two[1] + table.y;
}"""


@pytest.fixture
def checked(needs):
    needs("glsl")

    def check(source=SOURCE, **changes):
        call = {
            "args": lambda k: [k.x, np.float32([0, 1, 0, 0]), None, k.y, 30, (0, 0, 3), (0, 4)],
            "constants": {"gain": 2, 7: True},
            "global_size": 30,
            "local_size": 8,
        }
        return wb.check(CASE, wb.glsl_kernel(source, **call | changes))

    return check


@pytest.mark.parametrize(
    "source",
    [
        SOURCE,
        SOURCE.replace("void main", "layout(local_size_x_id = 9) in;\nvoid main"),
        SOURCE.replace("p.n &&", "y.length() &&"),
    ],
    ids=["plain", "size by a constant", "length"],
)
def test_bindings_and_constants_arrive(checked, source):
    report = checked(source)
    assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"constants": {"gian": 2}}, "no constant 'gian'. It has: 7 is_on, 0 gain"),
        ({"constants": "2"}, "must be numbers"),
        ({"args": lambda k: [k.x, k.y]}, "4 buffers and 3 push constants"),
        ({"args": lambda k: [k.x, None, None, k.y, -1, 0, 0]}, "push constant n is uint32"),
        ({"local_size": 1 << 20}, "large"),
        ({"source": SOURCE + "\nlayout(local_size_x = 4) in;"}, "declares, (4, 1, 1)"),
        ({"preamble": "\noops"}, "preamble:2:"),
    ],
)
def test_what_does_not_fit_is_named(checked, changes, words):
    report = checked(**changes)
    assert report.verdict == "crash" and words in str(report), report


def test_16_bit_arithmetic_is_real(needs):
    needs("glsl")
    source = """#version 450
    layout(binding = 0) buffer X { f16vec4 x[]; };
    void main() { f16vec4 v = x[gl_GlobalInvocationID.x]; x[gl_GlobalInvocationID.x] = v * v * v; }"""
    extension = "#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require"
    kernel = wb.glsl_kernel(source, args=lambda k: [k.x], global_size=64, preamble=extension)
    x = np.linspace(1, 2, 256, dtype=np.float16)
    assert np.array_equal(wb.run(wb.case(lambda x: x * x * x, x), kernel)[0], x * x * x)


TRIPLE = """#version 450
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) buffer Y { float y[]; };
void main() { for (int i = 0; i < y.length(); i++) y[i] = x[i] * 3; }"""


def tripled(source, length=30):
    kernel = wb.glsl_kernel(source, args=lambda k: [k.x, k.y], global_size=1)
    return wb.check(wb.case(lambda x: x * 3, (length,)), kernel, probe=False)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("i <", "i <=", "past the end of output 0"),
        ("i = 0", "i = -1", "before the start of output 0"),
    ],
)
def test_a_buffer_whose_length_is_asked_for_has_guards(needs, old, new, words):
    needs("glsl")
    assert words in str(tripled(TRIPLE.replace(old, new)))


@pytest.mark.full
def test_loops_that_the_driver_cuts_short_give_no_verdict(needs):
    needs("glsl")
    short, long = tripled(TRIPLE, 65_000), tripled(TRIPLE, 66_000)
    assert short.verdict == "pass" and not long.failed, long
    assert long.verdict == "pass" or "65,535 iterations" in str(long)
