"""A Mat in an OpenCL device's memory, as a buffer or as an image."""

from typing import Any, Self

import numpy as np

from workbench.backends.devices.opencl_device import CHANNEL_TYPES, find_device
from workbench.backends.devices.opencl_driver import pyopencl
from workbench.errors import Unsupported, WorkbenchError, one_of, require
from workbench.numerics.arrays import Array
from workbench.tensors.ledger import allocated
from workbench.tensors.mat import Header, Mat, layout_like

_TEXEL = 4  # lanes


class DeviceMat(Header):
    """Unset device memory with the shape, type and pack of `like`, a Mat or a DeviceMat.

    `memory` is the pyopencl object, and `queue` its device's. A buffer has a Mat's layout. An image
    is w × (h · d) × c with no gaps, and a pack of 8 or 16 takes 2 or 4 texels along w.
    """

    def __init__(self, like: Header, *, image: bool = False, device: str | None = None) -> None:
        super().__init__(layout_like("like", like))
        self.is_image = one_of("image", image, (False, True))
        require(isinstance(device, str | None), f"device={device!r} must be a part of a name.")
        if device is None and isinstance(like, DeviceMat):
            device = like.device
        try:
            self._device = find_device(device)
        except Unsupported as error:
            raise WorkbenchError(f"DeviceMat: {error}") from None
        self.device: str = self._device.name
        self.queue = self._device.queue
        kind, create = ("an image", self._image) if image else ("a buffer", self._buffer)
        try:
            self.memory = allocated(f"{kind} of {self.shape} on the device", create)
        except pyopencl().MemoryError as error:
            raise MemoryError(str(error)) from None

    @classmethod
    def upload(cls, mat: Mat, *, image: bool = False, device: str | None = None) -> Self:
        require(isinstance(mat, Mat), f"mat must be a Mat, not {type(mat).__name__}.")
        uploaded = cls(mat, image=image, device=device)
        if image:
            host = np.ascontiguousarray(_packs(mat))
        else:
            host = mat.data if mat.layout == uploaded.layout else mat.clone().data
        uploaded._copy(uploaded.memory, host.view(np.uint8))
        return uploaded

    def download(self) -> Mat:
        mat = Mat.create_like(self)
        if self.is_image:
            texels = np.empty(_packs(mat).shape, mat.dtype)
            self._copy(texels.view(np.uint8), self.memory)
            _packs(mat)[...] = texels
        else:
            self._copy(mat.data.view(np.uint8), self.memory)
        return mat

    def _copy(self, target: Any, source: Any) -> None:
        box = {"origin": (0, 0, 0), "region": self._region()} if self.is_image else {}
        try:
            pyopencl().enqueue_copy(self.queue, target, source, **box)
        except pyopencl().MemoryError as error:  # a driver may allocate at first use
            raise MemoryError(str(error)) from None

    def _region(self) -> tuple[int, int, int]:
        return self.w * max(self.elempack // _TEXEL, 1), self.h * self.d, self.c

    def _buffer(self) -> Any:
        cl = pyopencl()
        if self.layout.nbytes > self._device.device.max_mem_alloc_size:
            raise MemoryError(f"{self.layout.nbytes:,} bytes is more than {self.device} allows")
        return cl.Buffer(self._device.context, cl.mem_flags.READ_WRITE, self.layout.nbytes)

    def _image(self) -> Any:
        cl, device, region = pyopencl(), self._device.device, self._region()
        require(device.image_support, f"{self.device} has no images. Use image=False.")
        most = (device.image3d_max_width, device.image3d_max_height, device.image3d_max_depth)
        require(
            all(n <= limit for n, limit in zip(region, most, strict=True)),
            f"an image of {region} texels is over this device's {most}. Use image=False.",
        )
        format = cl.ImageFormat(
            cl.channel_order.R if self.elempack == 1 else cl.channel_order.RGBA,
            getattr(cl.channel_type, CHANNEL_TYPES[self.layout.dtype]),
        )
        try:
            return cl.create_image(self._device.context, cl.mem_flags.READ_WRITE, format, region)
        except cl.LogicError as error:
            raise WorkbenchError(f"{self.device} cannot hold an image of {format}.") from error


def _packs(mat: Mat) -> Array:
    """A (block, position, lane) view: the memory's own order, without the gaps."""
    return mat.layout.lanes(mat.data).transpose(0, 2, 1)
