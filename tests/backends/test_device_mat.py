"""A Mat on an OpenCL device."""

import itertools
from contextlib import suppress

import numpy as np
import pytest

import workbench as wb
from workbench.backends.devices.opencl_driver import pyopencl
from workbench.options import PACKS
from workbench.tensors.mat import DTYPES

pytestmark = pytest.mark.parametrize("image", [False, True], ids=["buffer", "image"])

# Each reads the pack at (x, y, z) and writes it to the z-th of the output's dense planes.
READERS = {
    False: """__kernel void k(__global const float4 *mat, __global float4 *out, int cstep) {
        const int i = get_global_id(1) * get_global_size(0) + get_global_id(0), z = get_global_id(2);
        out[z * get_global_size(0) * get_global_size(1) + i] = mat[z * cstep + i]; }""",
    True: """__kernel void k(__read_only image3d_t mat, __global float4 *out, int cstep) {
        const int4 at = (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0);
        out[(at.z * get_global_size(1) + at.y) * get_global_size(0) + at.x] = read_imagef(mat, at); }""",
}


def values(shape, dtype="float32"):
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_upload_and_download(image, dtype, opencl):
    for shape, pack in itertools.product([(13,), (24, 5), (17, 3, 3), (6, 2, 3, 5)], PACKS):
        mat = wb.Mat.from_array(values(shape, dtype), pack, pad_channels=True)
        back = wb.DeviceMat.upload(mat, image=image, device=opencl.device).download()
        assert back.layout == mat.layout
        assert back.data.tobytes() == mat.data.tobytes()


def test_a_view_is_realigned_on_the_way(image, opencl):
    view = wb.Mat.from_array(values((2, 3, 3, 5))).channel(1)
    back = wb.DeviceMat.upload(view, image=image, device=opencl.device).download()
    np.testing.assert_array_equal(back, view)


def test_a_kernel_finds_each_pack_in_its_place(image, opencl):
    x, cl = values((8, 2, 3, 5)), pyopencl()
    mat = wb.DeviceMat.upload(wb.Mat.from_array(x, pack=4), image=image, device=opencl.device)
    out = wb.DeviceMat(wb.Mat((x.size,)), device=mat.device)
    kernel = cl.Program(mat.queue.context, READERS[image]).build().k
    work = (mat.w, mat.h * mat.d, mat.c)
    kernel(mat.queue, work, None, mat.memory, out.memory, np.int32(mat.cstep))
    expected = wb.convert_layout(x[None], "NCHW", "NC4HW4")
    np.testing.assert_array_equal(out.download(), expected.ravel())


def test_create_like(image, opencl):
    mat = wb.Mat((16, 3, 3), "float16", pack=8)
    first = wb.DeviceMat(mat, image=image, device=opencl.device)
    second = wb.DeviceMat(first, image=not image)
    assert isinstance(first.memory, pyopencl().Image) == image
    assert isinstance(second.memory, pyopencl().Image) != image
    assert (second.device, second.w, second.c, second.cstep) == (first.device, 3, 2, 9)
    assert wb.Mat.create_like(second).layout == mat.layout


def test_device_allocations_can_be_made_to_fail(image, opencl):
    def copying(case, options):
        mat = wb.Mat.from_array(case.inputs[0])
        return wb.DeviceMat.upload(mat, image=image, device=opencl.device).download()

    def swallowing(case, options):
        with suppress(MemoryError):
            return copying(case, options)
        return np.zeros(case.output_shapes[0])

    case = wb.case("Noop", (3, 2, 3))
    good, bad = (
        wb.check(case, wb.backend(kernel, isolate=False), memory="oom")
        for kernel in (copying, swallowing)
    )
    assert (good.verdict, bad.verdict) == ("pass", "fail")
    assert any("on the device" in finding.message for finding in bad.findings)


def test_mistakes_are_named(image, opencl):
    with pytest.raises(wb.WorkbenchError, match="must be a Mat"):
        wb.DeviceMat.upload(np.zeros(3), image=image)
    with pytest.raises(wb.WorkbenchError, match="no OpenCL device matches"):
        wb.DeviceMat(wb.Mat((3,)), image=image, device="no such device")
    if image:
        with pytest.raises(wb.WorkbenchError, match="texels"):
            wb.DeviceMat(wb.Mat((2**20,)), image=True, device=opencl.device)
