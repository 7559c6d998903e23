"""A compiled shader on a Vulkan device: its constants, its layout, and one dispatch."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from workbench.backends.devices.spirv import Binding, Module
from workbench.backends.devices.vulkan_driver import Driver
from workbench.backends.process.serving import retire
from workbench.errors import Crashed, Unsupported
from workbench.numerics.arrays import Shape

Range = tuple[Any, int, int]  # a buffer's handle, an offset and a length


class Pipeline:
    def __init__(
        self, driver: Driver, module: Module, given: Sequence[tuple[Any, Any]], local: Shape | None
    ) -> None:
        """`given` has the specialisation constants, each with its name or number."""
        if lacking := [name for n, name in driver.lacking.items() if n in module.capabilities]:
            raise Unsupported(f"{driver.name} lacks {', '.join(lacking)}")
        self._driver, self._vk, self.module = driver, driver.vk, module
        ends = (max(offsets) + np.dtype(x.dtype).itemsize for x, offsets in module.pushed)
        self._pushed = -(-max(ends, default=0) // 4) * 4  # bytes
        if self._pushed > driver.limits.maxPushConstantsSize:
            raise Unsupported(
                f"{self._pushed} bytes of push constants are too many for {driver.name}"
            )
        constants = _constants(module, given)
        self._local_size = _local_size(module, constants, local, driver.limits)
        self._sets, self._layout = self._layouts()
        self._pipeline = self._specialised(constants)

    def dispatch(self, ranges: Sequence[Range], numbers: Sequence[bytes], size: Shape) -> float:
        """Run it to its end on `size` invocations, and give the seconds that it took."""
        vk, driver = self._vk, self._driver
        groups = [-(-n // m) for n, m in zip((*size, 1, 1), self._local_size, strict=False)]
        most = list(driver.limits.maxComputeWorkGroupCount)
        if any(n > limit for n, limit in zip(groups, most, strict=True)):
            raise Unsupported(f"{groups} work-groups are over this device's limit, {most}")
        with ExitStack() as cleanup:
            pool = driver.made("CommandPool", cleanup, queueFamilyIndex=driver.family)
            wanted = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
            commands = vk.vkAllocateCommandBuffers(driver.device, wanted)[0]
            self._record(commands, self._bound(ranges, cleanup), self._packed(numbers), groups)
            work, start = vk.VkSubmitInfo(pCommandBuffers=[commands]), time.perf_counter()
            try:
                vk.vkQueueSubmit(driver.queue, 1, [work], None)
                vk.vkQueueWaitIdle(driver.queue)
            except vk.VkErrorDeviceLost:
                retire()
                raise Crashed(
                    "The device stopped the shader: a bad address, or too long a run."
                ) from None
            return time.perf_counter() - start

    def _record(self, commands: Any, sets: Any, pushed: bytearray, groups: list[int]) -> None:
        vk, point = self._vk, self._vk.VK_PIPELINE_BIND_POINT_COMPUTE
        vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
        vk.vkCmdBindPipeline(commands, point, self._pipeline)
        vk.vkCmdBindDescriptorSets(commands, point, self._layout, 0, len(sets), sets, 0, None)
        if pushed:
            stage, data = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.ffi.from_buffer(pushed)
            vk.vkCmdPushConstants(commands, self._layout, stage, 0, len(pushed), data)
        vk.vkCmdDispatch(commands, *groups)
        writes, shaders = vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        uses = writes | vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_HOST_READ_BIT
        barrier = vk.VkMemoryBarrier(srcAccessMask=writes, dstAccessMask=uses)
        after = shaders | vk.VK_PIPELINE_STAGE_HOST_BIT
        vk.vkCmdPipelineBarrier(commands, shaders, after, 0, 1, [barrier], 0, None, 0, None)
        vk.vkEndCommandBuffer(commands)

    def _packed(self, numbers: Sequence[bytes]) -> bytearray:
        pushed = bytearray(self._pushed)
        for (parameter, offsets), value in zip(self.module.pushed, numbers, strict=True):
            size = np.dtype(parameter.dtype).itemsize
            for i, at in enumerate(offsets):
                pushed[at : at + size] = value[i * size : (i + 1) * size]
        return pushed

    def _kind(self, binding: Binding) -> int:
        kind = "UNIFORM" if binding.is_uniform else "STORAGE"
        return getattr(self._vk, f"VK_DESCRIPTOR_TYPE_{kind}_BUFFER")

    def _bound(self, ranges: Sequence[Range], cleanup: ExitStack) -> Any:
        vk, driver, bindings = self._vk, self._driver, self.module.bindings
        room = [vk.VkDescriptorPoolSize(type=self._kind(x), descriptorCount=1) for x in bindings]
        pool = driver.made("DescriptorPool", cleanup, maxSets=len(self._sets), pPoolSizes=room)
        wanted = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=self._sets)
        sets = vk.vkAllocateDescriptorSets(driver.device, wanted)
        for binding, (handle, offset, length) in zip(bindings, ranges, strict=True):
            write = vk.VkWriteDescriptorSet(
                dstSet=sets[binding.place[0]],
                dstBinding=binding.place[1],
                descriptorCount=1,
                descriptorType=self._kind(binding),
                pBufferInfo=[vk.VkDescriptorBufferInfo(buffer=handle, offset=offset, range=length)],
            )
            vk.vkUpdateDescriptorSets(driver.device, 1, [write], 0, None)
        return sets

    def _layouts(self) -> tuple[list[Any], Any]:
        """Of each set, and of the whole."""
        vk, made, bindings = self._vk, self._driver.made, self.module.bindings
        stage, sets = vk.VK_SHADER_STAGE_COMPUTE_BIT, []
        for index in range(bindings[-1].place[0] + 1):
            own = [
                vk.VkDescriptorSetLayoutBinding(
                    binding=x.place[1],
                    descriptorType=self._kind(x),
                    descriptorCount=1,
                    stageFlags=stage,
                )
                for x in bindings
                if x.place[0] == index
            ]
            sets.append(made("DescriptorSetLayout", None, pBindings=own or None))
        whole = vk.VkPushConstantRange(stageFlags=stage, offset=0, size=self._pushed)
        ranges = [whole] if self._pushed else None
        return sets, made("PipelineLayout", None, pSetLayouts=sets, pPushConstantRanges=ranges)

    def _specialised(self, constants: dict[int, bytes]) -> Any:
        vk, driver, code, special = self._vk, self._driver, self.module.code, None
        entries = [
            vk.VkSpecializationMapEntry(constantID=number, offset=8 * i, size=len(value))
            for i, (number, value) in enumerate(constants.items())
        ]
        data = vk.ffi.from_buffer(b"".join(x.ljust(8, b"\0") for x in constants.values()))
        if entries:
            special = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=len(data), pData=data)
        with ExitStack() as cleanup:
            stage = vk.VkPipelineShaderStageCreateInfo(
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=driver.made("ShaderModule", cleanup, codeSize=len(code), pCode=code),
                pName="main",
                pSpecializationInfo=special,
            )
            wanted = vk.VkComputePipelineCreateInfo(stage=stage, layout=self._layout)
            try:
                return vk.vkCreateComputePipelines(driver.device, None, 1, [wanted], None)[0]
            except vk.VkError as error:
                raise Crashed(f"The driver refused the shader: {type(error).__name__}.") from None


def _local_size(
    module: Module, constants: dict[int, bytes], given: Shape | None, limits: Any
) -> Shape:
    """Also sets the constants that stand for it."""
    sizes = []
    for axis, (size, number) in enumerate(module.local_size()):
        if number is not None and given:
            constants[number] = np.uint32((*given, 1, 1)[axis]).tobytes()
        sizes.append(int.from_bytes(constants[number], "little") if number in constants else size)
    if given and [*given, 1, 1][:3] != sizes:
        raise Crashed(
            f"local_size={given} is not the one that the shader declares, {tuple(sizes)}."
        )
    most, longest = limits.maxComputeWorkGroupInvocations, list(limits.maxComputeWorkGroupSize)
    if np.greater(sizes, longest).any() or not 0 < np.prod(sizes) <= most:
        raise Crashed(
            f"A work-group of {tuple(sizes)} does not fit this device, which allows {most}."
        )
    return tuple(sizes)


def _constants(module: Module, given: Sequence[tuple[Any, Any]]) -> dict[int, bytes]:
    numbers: dict[Any, int] = {
        key: n for n, (name, _) in module.constants.items() for key in (n, name)
    }
    if unknown := [key for key, _ in given if key not in numbers]:
        known = ", ".join(f"{n} {name}".strip() for n, (name, _) in module.constants.items())
        raise Crashed(f"The shader has no constant {unknown[0]!r}. It has: {known or 'none'}.")
    return {numbers[key]: module.constants[numbers[key]][1].fitted(x, {}) for key, x in given}
