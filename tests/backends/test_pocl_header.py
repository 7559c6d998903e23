"""A program on PoCL is given only some of OpenCL's declarations, and must not be able to tell."""

import pytest

import workbench as wb
from workbench.backends.devices.opencl_device import find_device
from workbench.backends.devices.pocl_header import with_short_header

CASE = wb.case("TanH", (4, 3))
KERNEL = "__kernel void k(__global float *x) { x[get_global_id(0)] = F(x[get_global_id(0)]); }"


def verdict(before, **keywords):
    kernel = wb.opencl_kernel(
        f"{before}\n{KERNEL}", args=lambda k: [k.x], global_size=12, **keywords
    )
    return wb.check(CASE, wb.backend(kernel, isolate=False), pack=1).verdict


@pytest.fixture(autouse=True)
def pocl(opencl):
    if "PoCL 7." not in find_device(None).device.platform.version:
        pytest.skip("only PoCL 7 gets a short header")


def test_only_the_functions_that_it_names_are_declared():
    source, _ = with_short_header("tanh", ())
    assert "tanh(double16" in source and "erfc" not in source


def test_a_name_may_be_pasted_together():
    assert verdict("#define F(x) ta##nh(x)") == "pass"


def test_a_name_may_come_from_the_options():
    assert verdict("", build_options="-DF=tanh") == "pass"


def test_a_name_may_come_from_an_included_file(tmp_path):
    (tmp_path / "mine.h").write_text("#define F tanh")
    assert verdict('#include "mine.h"', build_options=f"-I {tmp_path}") == "pass"
