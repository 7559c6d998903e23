"""Vulkan's plumbing: its devices, and making buffers and other objects on one."""

from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from workbench.errors import Unsupported, memory_limit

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


def find(wanted: str | None) -> "Driver":
    if not (devices := _all_devices()):
        raise Unsupported(f"there is no device with Vulkan 1.2.{memory_limit()} {_HOW_TO_GET}")
    for name, physical in devices.items():
        if (wanted or "").lower() in name.lower():
            return Driver(name, physical)
    raise Unsupported(f"no Vulkan device matches {wanted!r}. There are: {', '.join(devices)}.")


class Driver:
    """An opened device, with every feature that it has."""

    def __init__(self, name: str, physical: Any) -> None:
        vk = self.vk = _vulkan()
        self.name, self._about = name, vk.vkGetPhysicalDeviceProperties(physical)
        self.limits = self._about.limits  # a view, which needs the whole to be kept
        self._heaps = vk.vkGetPhysicalDeviceMemoryProperties(physical)
        newer = vk.VkPhysicalDeviceVulkan12Features()
        older = vk.VkPhysicalDeviceVulkan11Features(pNext=newer)
        every = vk.VkPhysicalDeviceFeatures2(pNext=older)
        vk.vkGetPhysicalDeviceFeatures2(physical, every)
        every.features.robustBufferAccess = False  # it would hide what the guards are there to show
        parts = (every.features, older, newer)
        self.lacking = {
            n: x for n, x in _FEATURES.items() if not any(getattr(p, x, 0) for p in parts)
        }
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(physical)
        family = next(i for i, x in enumerate(families) if x.queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=family, pQueuePriorities=[1.0])
        self.device = vk.vkCreateDevice(
            physical, vk.VkDeviceCreateInfo(pNext=every, pQueueCreateInfos=[queue]), None
        )
        self.queue, self.family = vk.vkGetDeviceQueue(self.device, family, 0), family

    def made(self, kind: str, cleanup: ExitStack | None, **members: Any) -> Any:
        description = getattr(self.vk, f"Vk{kind}CreateInfo")(**members)
        made = getattr(self.vk, f"vkCreate{kind}")(self.device, description, None)
        if cleanup:
            cleanup.callback(getattr(self.vk, f"vkDestroy{kind}"), self.device, made, None)
        return made

    def buffer(self, nbytes: int, cleanup: ExitStack) -> tuple[Any, Any]:
        vk, device = self.vk, self.device
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_UNIFORM_BUFFER_BIT
        handle = self.made("Buffer", cleanup, size=nbytes, usage=usage)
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
