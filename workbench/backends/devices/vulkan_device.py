"""Vulkan devices, which run compute shaders."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from workbench.backends.devices import c_text
from workbench.backends.devices.device import Device, Kernel, Memory, Source, saved
from workbench.backends.devices.glsl_compiler import spirv
from workbench.backends.devices.spirv import Binding, Module
from workbench.backends.process.worker import retire
from workbench.errors import Crashed, Unsupported, memory_limit
from workbench.numerics.arrays import Shape
from workbench.tensors.buffer import GUARD, Buffer

_HOW_TO_GET = (
    "`pip install vulkan`; and your GPU's driver, or for the CPU on Debian or Ubuntu"
    " `apt install libvulkan1 mesa-vulkan-drivers`."
)
_FEATURES = {  # that SPIR-V's capabilities need
    9: "shaderFloat16",
    10: "shaderFloat64",
    11: "shaderInt64",
    22: "shaderInt16",
    39: "shaderInt8",
    4433: "storageBuffer16BitAccess",
    4435: "storagePushConstant16",
    4448: "storageBuffer8BitAccess",
}
_UNUSED = 256  # bytes, for a binding that is given None


@cache
def _vulkan() -> Any:
    try:
        import vulkan
    except (ImportError, OSError) as error:
        raise Unsupported(f"Vulkan did not load ({error}). {_HOW_TO_GET}") from None
    return vulkan


@cache
def _all_devices() -> dict[str, Any]:
    """By name, GPUs first."""
    vk = _vulkan()
    application = vk.VkApplicationInfo(apiVersion=vk.VK_MAKE_VERSION(1, 2, 0))
    try:
        instance = vk.vkCreateInstance(vk.VkInstanceCreateInfo(pApplicationInfo=application), None)
        found = [
            (vk.vkGetPhysicalDeviceProperties(x), x)
            for x in vk.vkEnumeratePhysicalDevices(instance)
        ]
    except vk.VkError:
        return {}
    found.sort(key=lambda each: each[0].deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU)
    return {about.deviceName: x for about, x in found if about.apiVersion >= application.apiVersion}


@cache
def vulkan_device(wanted: str | None) -> "VulkanDevice":
    if not (devices := _all_devices()):
        raise Unsupported(f"there is no device with Vulkan 1.2.{memory_limit()} {_HOW_TO_GET}")
    for name, physical in devices.items():
        if (wanted or "").lower() in name.lower():
            return VulkanDevice(name, physical)
    raise Unsupported(f"no Vulkan device matches {wanted!r}. There are: {', '.join(devices)}.")


@dataclass(frozen=True)
class _Pipeline:
    module: Module
    pipeline: Any
    layout: Any
    sets: list[Any]  # their layouts
    local_size: Shape
    pushed: int  # bytes


class VulkanDevice(Device):
    def __init__(self, name: str, physical: Any) -> None:
        super().__init__()
        vk = self._vk = _vulkan()
        self.name, self._about = name, vk.vkGetPhysicalDeviceProperties(physical)
        self._heaps = vk.vkGetPhysicalDeviceMemoryProperties(physical)
        newer = vk.VkPhysicalDeviceVulkan12Features()
        older = vk.VkPhysicalDeviceVulkan11Features(pNext=newer)
        every = vk.VkPhysicalDeviceFeatures2(pNext=older)
        vk.vkGetPhysicalDeviceFeatures2(physical, every)
        every.features.robustBufferAccess = False  # it would hide what the guards are there to show
        parts = (every.features, older, newer)
        self._lacking = {
            n: x for n, x in _FEATURES.items() if not any(getattr(p, x, 0) for p in parts)
        }
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        family = next(i for i, x in enumerate(families) if x.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        self._device = vk.vkCreateDevice(
            physical, vk.VkDeviceCreateInfo(pNext=every, pQueueCreateInfos=[queue]), None
        )
        self._queue, self._family = vk.vkGetDeviceQueue(self._device, family, 0), family

    def allocate(self, buffer: Buffer, cleanup: ExitStack) -> Memory:
        if buffer.whole.nbytes > self._about.limits.maxStorageBufferRange:
            raise Unsupported(f"{buffer.name} is larger than {self.name} can bind")
        handle, mapped = self._buffer(buffer.whole.nbytes, cleanup)
        mapped[...] = buffer.whole
        return Memory((handle, buffer.origin, buffer.given.nbytes, len(mapped)), mapped)

    def read(self, buffer: Buffer, memory: Memory) -> None:
        buffer.whole[...] = memory.whole

    def build(self, source: Source) -> Kernel:
        settings, files = dict(source.settings), saved(c_text.included(source.text, source.flags))
        preamble, local = settings.get("preamble", ""), settings.get("local_size")
        if local and not re.search(r"local_size_[xyz]", preamble + c_text.code(source.text)):
            sizes = ", ".join(
                f"local_size_{axis} = {n}" for axis, n in zip("xyz", local, strict=False)
            )
            preamble += f"\nlayout({sizes}) in;"
        bare = Source(source.text, source.file, None, source.flags)
        module = _module(bare, preamble, tuple(files.items()))
        if lacking := module.capabilities & self._lacking.keys():
            raise Unsupported(
                f"{self.name} lacks {', '.join(map(self._lacking.__getitem__, lacking))}"
            )
        constants = _constants(module, settings.get("constants", ()))
        pipeline = self._pipeline(module, constants, self._local_size(module, constants, local))
        parameters = [x.parameter for x in module.bindings] + [x for x, _ in module.pushed]
        name = f"The shader, with {len(module.bindings)} buffers and {len(module.pushed)} push constants,"
        return Kernel(name, pipeline, parameters, files)

    def launch(self, kernel: Kernel, values: Sequence[Any], sizes: Mapping[str, Any]) -> float:
        vk, built, count = self._vk, kernel.handle, len(kernel.handle.module.bindings)
        groups = [
            -(-n // m)
            for n, m in zip((*sizes["global_size"], 1, 1), built.local_size, strict=False)
        ]
        most = list(self._about.limits.maxComputeWorkGroupCount)
        if any(n > limit for n, limit in zip(groups, most, strict=True)):
            raise Unsupported(f"{groups} work-groups are over this device's limit, {most}")
        pushed = bytearray(built.pushed)
        for (parameter, offsets), value in zip(built.module.pushed, values[count:], strict=True):
            size = parameter.dtype.itemsize
            for i, at in enumerate(offsets):
                pushed[at : at + size] = value[i * size : (i + 1) * size]
        with ExitStack() as cleanup:
            sets, point = (
                self._sets(built, values[:count], cleanup),
                vk.VK_PIPELINE_BIND_POINT_COMPUTE,
            )
            pool = self._made("CommandPool", cleanup, queueFamilyIndex=self._family)
            wanted = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
            commands = vk.vkAllocateCommandBuffers(self._device, wanted)[0]
            vk.vkBeginCommandBuffer(commands, vk.VkCommandBufferBeginInfo())
            vk.vkCmdBindPipeline(commands, point, built.pipeline)
            vk.vkCmdBindDescriptorSets(commands, point, built.layout, 0, len(sets), sets, 0, None)
            if pushed:
                stage, data = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.ffi.from_buffer(pushed)
                vk.vkCmdPushConstants(commands, built.layout, stage, 0, len(pushed), data)
            vk.vkCmdDispatch(commands, *groups)
            readers = (
                vk.VK_ACCESS_HOST_READ_BIT
                | vk.VK_ACCESS_SHADER_READ_BIT
                | vk.VK_ACCESS_SHADER_WRITE_BIT
            )
            barrier = vk.VkMemoryBarrier(
                srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=readers
            )
            shaders = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
            after = shaders | vk.VK_PIPELINE_STAGE_HOST_BIT
            vk.vkCmdPipelineBarrier(commands, shaders, after, 0, 1, [barrier], 0, None, 0, None)
            vk.vkEndCommandBuffer(commands)
            start = time.perf_counter()
            try:
                vk.vkQueueSubmit(
                    self._queue, 1, [vk.VkSubmitInfo(pCommandBuffers=[commands])], None
                )
                vk.vkQueueWaitIdle(self._queue)
            except vk.VkErrorDeviceLost:
                retire()
                raise Crashed(
                    "The device stopped the shader: a bad address, or too long a run."
                ) from None
            return time.perf_counter() - start

    def _made(self, kind: str, cleanup: ExitStack | None, **members: Any) -> Any:
        description = getattr(self._vk, f"Vk{kind}CreateInfo")(**members)
        made = getattr(self._vk, f"vkCreate{kind}")(self._device, description, None)
        if cleanup:
            cleanup.callback(getattr(self._vk, f"vkDestroy{kind}"), self._device, made, None)
        return made

    def _buffer(self, nbytes: int, cleanup: ExitStack) -> tuple[Any, Any]:
        vk, device = self._vk, self._device
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
        handle = self._made("Buffer", cleanup, size=nbytes, usage=usage)
        needs = vk.vkGetBufferMemoryRequirements(device, handle)
        wanted = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
        kind = next(
            i
            for i in range(self._heaps.memoryTypeCount)
            if needs.memoryTypeBits >> i & 1
            and self._heaps.memoryTypes[i].propertyFlags & wanted == wanted
        )
        try:
            request = vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind)
            memory = vk.vkAllocateMemory(device, request, None)
        except (vk.VkErrorOutOfDeviceMemory, vk.VkErrorOutOfHostMemory):
            raise MemoryError(f"{self.name} has no room for {nbytes:,} bytes") from None
        cleanup.callback(vk.vkFreeMemory, device, memory, None)
        vk.vkBindBufferMemory(device, handle, memory, 0)
        return handle, np.frombuffer(vk.vkMapMemory(device, memory, 0, nbytes, 0), np.uint8)

    def _kind(self, binding: Binding) -> int:
        return getattr(
            self._vk, f"VK_DESCRIPTOR_TYPE_{'UNIFORM' if binding.is_uniform else 'STORAGE'}_BUFFER"
        )

    def _sets(self, built: _Pipeline, buffers: Sequence[Any], cleanup: ExitStack) -> Any:
        vk, bindings = self._vk, built.module.bindings
        room = [vk.VkDescriptorPoolSize(type=self._kind(x), descriptorCount=1) for x in bindings]
        pool = self._made("DescriptorPool", cleanup, maxSets=len(built.sets), pPoolSizes=room)
        wanted = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool, pSetLayouts=built.sets)
        sets = vk.vkAllocateDescriptorSets(self._device, wanted)
        for binding, buffer in zip(bindings, buffers, strict=True):
            unused = GUARD, _UNUSED, GUARD + _UNUSED
            handle, origin, nbytes, end = buffer or (self._buffer(unused[2], cleanup)[0], *unused)
            start, end = origin - binding.lead, origin + nbytes if binding.is_exact else end
            part = vk.VkDescriptorBufferInfo(buffer=handle, offset=start, range=end - start)
            write = vk.VkWriteDescriptorSet(
                dstSet=sets[binding.place[0]],
                dstBinding=binding.place[1],
                descriptorCount=1,
                descriptorType=self._kind(binding),
                pBufferInfo=[part],
            )
            vk.vkUpdateDescriptorSets(self._device, 1, [write], 0, None)
        return sets

    def _local_size(
        self, module: Module, constants: dict[int, bytes], given: Shape | None
    ) -> Shape:
        """Also sets the constants that stand for it."""
        sizes = []
        for axis, (size, number) in enumerate(module.local_size()):
            if number is not None and given:
                constants[number] = np.uint32((*given, 1, 1)[axis]).tobytes()
            sizes.append(
                int.from_bytes(constants[number], "little") if number in constants else size
            )
        if given and [*given, 1, 1][:3] != sizes:
            raise Crashed(
                f"local_size={given} is not the one that the shader declares, {tuple(sizes)}."
            )
        limits = self._about.limits
        is_too_long = any(
            n > most for n, most in zip(sizes, limits.maxComputeWorkGroupSize, strict=True)
        )
        if is_too_long or not 0 < np.prod(sizes) <= limits.maxComputeWorkGroupInvocations:
            most = limits.maxComputeWorkGroupInvocations
            raise Crashed(
                f"A work-group of {tuple(sizes)} does not fit this device, which allows {most}."
            )
        return tuple(sizes)

    def _pipeline(self, module: Module, constants: dict[int, bytes], local: Shape) -> _Pipeline:
        vk, stage = self._vk, self._vk.VK_SHADER_STAGE_COMPUTE_BIT
        if not module.bindings:
            raise Crashed("The shader has no buffer.")
        sets = []
        for index in range(module.bindings[-1].place[0] + 1):
            own = [
                vk.VkDescriptorSetLayoutBinding(
                    binding=x.place[1],
                    descriptorType=self._kind(x),
                    descriptorCount=1,
                    stageFlags=stage,
                )
                for x in module.bindings
                if x.place[0] == index
            ]
            sets.append(self._made("DescriptorSetLayout", None, pBindings=own or None))
        ends = (max(offsets) + np.dtype(x.dtype).itemsize for x, offsets in module.pushed)
        pushed = -(-max(ends, default=0) // 4) * 4
        if pushed > self._about.limits.maxPushConstantsSize:
            raise Unsupported(f"{pushed} bytes of push constants are more than {self.name} takes")
        ranges = (
            [vk.VkPushConstantRange(stageFlags=stage, offset=0, size=pushed)] if pushed else None
        )
        layout = self._made("PipelineLayout", None, pSetLayouts=sets, pPushConstantRanges=ranges)
        entries = [
            vk.VkSpecializationMapEntry(constantID=number, offset=8 * i, size=len(value))
            for i, (number, value) in enumerate(constants.items())
        ]
        data = vk.ffi.from_buffer(b"".join(x.ljust(8, b"\0") for x in constants.values()))
        special = (
            vk.VkSpecializationInfo(pMapEntries=entries, dataSize=len(data), pData=data)
            if entries
            else None
        )
        with ExitStack() as cleanup:
            shader = self._made(
                "ShaderModule", cleanup, codeSize=len(module.code), pCode=module.code
            )
            first = vk.VkPipelineShaderStageCreateInfo(
                stage=stage, module=shader, pName="main", pSpecializationInfo=special
            )
            wanted = vk.VkComputePipelineCreateInfo(stage=first, layout=layout)
            try:
                pipeline = vk.vkCreateComputePipelines(self._device, None, 1, [wanted], None)[0]
            except vk.VkError as error:
                raise Crashed(f"The driver refused the shader: {type(error).__name__}.") from None
        return _Pipeline(module, pipeline, layout, sets, local, pushed)


@lru_cache(maxsize=64)
def _module(source: Source, preamble: str, files: Any) -> Module:
    """Other constants need no other compilation. `files` only tells an edit."""
    return Module(spirv(source, preamble), GUARD)


def _constants(module: Module, given: Sequence[tuple[Any, Any]]) -> dict[int, bytes]:
    numbers: dict[Any, int] = {
        key: n for n, (name, _) in module.constants.items() for key in (n, name)
    }
    if unknown := [key for key, _ in given if key not in numbers]:
        known = ", ".join(f"{n} {name}".strip() for n, (name, _) in module.constants.items())
        raise Crashed(f"The shader has no constant {unknown[0]!r}. It has: {known or 'none'}.")
    return {numbers[key]: module.constants[numbers[key]][1].fitted(x, {}) for key, x in given}
