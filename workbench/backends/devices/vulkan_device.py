"""Vulkan devices, which run compute shaders."""

import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache
from typing import Any

import numpy as np

from workbench.backends.devices import c_text
from workbench.backends.devices.device import Device, Kernel, Memory, Source, saved
from workbench.backends.devices.glsl_compiler import spirv
from workbench.backends.devices.spirv import Binding, Module
from workbench.backends.devices.vulkan_driver import Driver, find
from workbench.backends.devices.vulkan_pipeline import Pipeline, Range
from workbench.errors import Crashed, Unsupported
from workbench.tensors.buffer import GUARD, Buffer

_UNUSED = 256  # bytes, for a binding that is given None
# Mesa's software driver gives all an invocation's loops 65,535 turns, and then one each, in silence.
# So a loop of two turns runs after the shader, and tells whether they were used up.
_LOOP_TEST = """#undef main
layout(set = 7, binding = 999) volatile buffer WorkbenchLoops { uint workbench_loops[2]; };
void main() {
    shader_main();
    uint workbench_turn = 0;
    while (workbench_turn < workbench_loops[0]) workbench_turn++;
    if (workbench_turn < workbench_loops[0]) workbench_loops[1] = 1;
}"""


@cache
def vulkan_device(wanted: str | None) -> "VulkanDevice":
    return VulkanDevice(find(wanted))


class VulkanDevice(Device):
    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self.name, self._driver = driver.name, driver
        self._is_software = driver.name.startswith("llvmpipe")  # Mesa's

    def allocate(self, buffer: Buffer, cleanup: ExitStack) -> Memory:
        if buffer.whole.nbytes > self._driver.limits.maxStorageBufferRange:
            raise Unsupported(f"{buffer.name} is larger than {self.name} can bind")
        handle, mapped = self._driver.buffer(buffer.whole.nbytes, cleanup)
        mapped[...] = buffer.whole
        return Memory((handle, buffer.origin, buffer.given.nbytes), mapped)

    def read(self, buffer: Buffer, memory: Memory) -> None:
        buffer.whole[...] = memory.whole

    def build(self, source: Source) -> Kernel:
        settings, files = dict(source.settings), saved(c_text.included(source.text, source.flags))
        preamble, local = settings.get("preamble", ""), settings.get("local_size")
        if local and not re.search(r"local_size_[xyz]", preamble + c_text.code(source.text)):
            sizes = (f"local_size_{axis} = {n}" for axis, n in zip("xyz", local, strict=False))
            preamble += f"\nlayout({', '.join(sizes)}) in;"
        bare = Source(source.text, source.file, None, source.flags)
        module = _module(bare, preamble, self._is_software, tuple(files.items()))
        if not (own := module.bindings[: -1 if self._is_software else None]):
            raise Crashed("The shader has no buffer.")
        pipeline = Pipeline(self._driver, module, settings.get("constants", ()), local)
        parameters = [x.parameter for x in own] + [x for x, _ in module.pushed]
        name = f"The shader, with {len(own)} buffers and {len(module.pushed)} push constants,"
        kernel = Kernel(name, pipeline, parameters, files)
        if self._is_software:  # it compiles at the first dispatch, which must not count as a run
            zeros = [bytes(8 * len(offsets)) for _, offsets in module.pushed]
            self.launch(kernel, [None] * len(own) + zeros, {"global_size": (0,)})
        return kernel

    def launch(self, kernel: Kernel, values: Sequence[Any], sizes: Mapping[str, Any]) -> float:
        module = kernel.handle.module
        count = len(values) - len(module.pushed)
        with ExitStack() as cleanup:
            pairs = zip(module.bindings, values[:count], strict=False)
            ranges = [self._guarded(binding, own, cleanup) for binding, own in pairs]
            if self._is_software:
                handle, mapped = self._driver.buffer(8, cleanup)
                loops = mapped.view(np.uint32)
                loops[:], ranges = (2, 0), [*ranges, (handle, 0, 8)]
            seconds = kernel.handle.dispatch(ranges, values[count:], sizes["global_size"])
            if self._is_software and loops[1]:
                raise Unsupported(
                    "Mesa's software driver ended the shader's loops after 65,535 iterations."
                    " Unless one is endless, use a smaller case or a GPU"
                )
        return seconds

    def _guarded(self, binding: Binding, own: Range | None, cleanup: ExitStack) -> Range:
        unused = 2 * GUARD + _UNUSED
        handle, origin, nbytes = own or (self._driver.buffer(unused, cleanup)[0], GUARD, _UNUSED)
        return handle, origin - binding.lead, binding.lead + nbytes + binding.trail


@lru_cache(maxsize=64)
def _module(source: Source, preamble: str, tests_loops: bool, files: Any) -> Module:
    """Other constants need no other compilation. `files` only tells an edit."""
    before, after = ("\n#define main shader_main", _LOOP_TEST) if tests_loops else ("", "")
    return Module(spirv(source, preamble + before, after), GUARD)
