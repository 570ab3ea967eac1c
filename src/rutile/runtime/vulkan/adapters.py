"""The Vulkan devices of this machine, and what each can do. Asking starts none of them."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from rutile.bundle.vulkan import Matrix, VulkanTarget
from rutile.errors import SetupError
from rutile.runtime.vulkan import api, features
from rutile.runtime.vulkan import structures as vk

_INTEGRATED, _DISCRETE, _VIRTUAL, _CPU = 1, 2, 3, 4
_COMPUTE_QUEUE = 2
_SUBGROUP_OPERATIONS = 0x1 | 0x2 | 0x8 | 0x10
"""Basic ones, votes, ballots and shuffles."""
_SUBGROUP_SCOPE = 3
_COMPONENTS = {0: "f16", 1: "f32", 3: "i8", 5: "i32", 7: "u8", 9: "u32"}
_NEWER_COMPONENTS = {
    "shaderBFloat16CooperativeMatrix": {1000141000: "bf16"},
    "shaderFloat8CooperativeMatrix": {1000491002: "e4m3", 1000491003: "e5m2"},
}
_TIED_WIDTHS = {0: (16, 64), 1: (), 2: features.WIDTHS}
"""The widths that must have one mode, by `VkShaderFloatControlsIndependence`."""
_MOST_PUSH_BYTES = 256
_USUAL_MULTIPROCESSORS = 32
"""What is assumed of a device that does not say."""


class Adapter:
    """A physical device."""

    def __init__(self, instance: api.Functions, handle: int) -> None:
        self.instance, self.handle = instance, handle
        whole = vk.Properties2()
        instance.run("vkGetPhysicalDeviceProperties", handle, whole.properties)
        self.properties, self.limits = whole.properties, whole.properties.limits
        self.name: str = self.properties.deviceName.decode(errors="replace")
        self.is_gpu = self.properties.deviceType in (_INTEGRATED, _DISCRETE, _VIRTUAL)
        self.lacks = ["Vulkan 1.2"]
        """What it would need to run kernels. If that is its version, nothing else is known of it."""
        if self.properties.apiVersion >= api.VERSION_1_2:
            self._examine()

    def _examine(self) -> None:
        listed = api.enumerated(
            self.instance.call, "vkEnumerateDeviceExtensionProperties", vk.ExtensionProperties, self.handle, None
        )
        self._extensions = {each.extensionName.decode() for each in listed}
        self._groups = [each for each in features.GROUPS if self._is_core(each) or each.extension in self._extensions]
        answers = [group.structure() for group in self._groups]
        self.instance.run("vkGetPhysicalDeviceFeatures2", self.handle, vk.chain(answers))
        pairs = zip(self._groups, answers, strict=True)
        self.features = {name for group, answer in pairs for name in group.names if getattr(answer, name)}
        self.lacks = [name for name in features.REQUIRED if name not in self.features]

        subgroups = self._ask(vk.SubgroupProperties)
        if ~subgroups.supportedOperations & _SUBGROUP_OPERATIONS or not subgroups.supportedStages & api.COMPUTE_STAGE:
            self.lacks.append("shuffles, votes and ballots in subgroups")
        self._choose_subgroup_size(subgroups.subgroupSize)
        self.features |= self._float_controls()
        driver = self._ask(vk.DriverProperties)
        self.driver = f"{driver.driverName.decode(errors='replace')} {driver.driverInfo.decode(errors='replace')}"
        self.max_allocation_bytes: int = self._ask(vk.Maintenance3Properties).maxMemoryAllocationSize
        self.instance.run("vkGetPhysicalDeviceMemoryProperties", self.handle, memory := vk.MemoryProperties())
        self.memory = memory

        families = api.enumerated(
            self.instance.run, "vkGetPhysicalDeviceQueueFamilyProperties", vk.QueueFamilyProperties, self.handle
        )
        usable = [number for number, family in enumerate(families) if family.queueFlags & _COMPUTE_QUEUE]
        self.lacks += [] if usable else ["a queue for compute"]
        # The family that cannot draw comes first, so that a long kernel does not hold up the desktop's own queue.
        self.family = min(usable, key=lambda number: families[number].queueFlags & 1, default=0)
        self.timestamp_bits: int = families[self.family].timestampValidBits

    def _is_core(self, group: features.Group) -> bool:
        return group.version is not None and self.properties.apiVersion >= group.version

    def _ask(self, kind: Any) -> Any:
        """Reads one structure of properties."""
        self.instance.run("vkGetPhysicalDeviceProperties2", self.handle, vk.Properties2(pNext=(answer := kind())))
        return answer

    def _float_controls(self) -> set[str]:
        """Lists the modes of floats. Denormals count only at widths that a kernel may choose them for."""
        floats = self._ask(vk.FloatControlsProperties)
        modes = {name for name, _ in floats._fields_ if name.startswith("shader") and getattr(floats, name)}
        for bits in (16, 64):
            if f"shaderFloat{bits}" not in self.features:  # A width that is absent must not hold back the others.
                modes |= {f"shaderSignedZeroInfNanPreserveFloat{bits}", f"shaderRoundingModeRTEFloat{bits}"}
        tied = {f"shaderDenormPreserveFloat{bits}" for bits in _TIED_WIDTHS[floats.denormBehaviorIndependence]}
        return modes if tied <= modes else modes - tied

    def _choose_subgroup_size(self, usual: int) -> None:
        """Chooses a warp's size if the device lets us, and else the nearest to it."""
        self.subgroup_size, self.max_subgroups = usual, 0
        """Where a pipeline must ask for that size, its block can have only so many subgroups. Elsewhere it is 0."""
        if "subgroupSizeControl" in self.features:
            control = self._ask(vk.SubgroupSizeControlProperties)
            least, most = control.minSubgroupSize, control.maxSubgroupSize
            if least != most and control.requiredSubgroupSizeStages & api.COMPUTE_STAGE:
                self.subgroup_size = min(max(32, least), most)
                self.max_subgroups = control.maxComputeWorkgroupSubgroups
            elif least != most:
                self.subgroup_size = 0

    @functools.cached_property
    def target(self) -> VulkanTarget:
        """The record that the compiler takes."""
        stated = {name for name, needs in features.OPTIONAL.items() if self.features.issuperset(needs.split())}
        vendor, lanes = self.properties.vendorID, self.subgroup_size
        found = stated | features.unstated(vendor, self.properties.driverVersion, lanes, self._extensions)
        return VulkanTarget(
            shared_bytes=self.limits.maxComputeSharedMemorySize & -1024,
            subgroup_size=self.subgroup_size,
            push_bytes=min(self.limits.maxPushConstantsSize, _MOST_PUSH_BYTES),
            features=frozenset(found - features.faulty(vendor, lanes)),
            matrices=tuple(sorted(self._matrices())) if "cooperativeMatrix" in self.features else (),
        )

    def _matrices(self) -> set[Matrix]:
        """Lists the products that a subgroup computes without saturating, from two factors of one type."""
        types = dict(_COMPONENTS)
        for feature in self.features & _NEWER_COMPONENTS.keys():
            types |= _NEWER_COMPONENTS[feature]
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        return {
            Matrix(each.MSize, each.NSize, each.KSize, types[each.AType], types[each.CType])
            for each in api.enumerated(self.instance.call, name, vk.CooperativeMatrixProperties, self.handle)
            if each.scope == _SUBGROUP_SCOPE and not each.saturatingAccumulation
            if (each.AType, each.CType) == (each.BType, each.ResultType) and {each.AType, each.CType} <= types.keys()
        }

    @functools.cached_property
    def multiprocessors(self) -> int:
        """NVIDIA's multiprocessors, or AMD's compute units."""
        if "VK_NV_shader_sm_builtins" in self._extensions:
            return int(self._ask(vk.NvidiaCoreProperties).shaderSMCount)
        if "VK_AMD_shader_core_properties" in self._extensions:
            cores = self._ask(vk.AmdCoreProperties)
            return int(cores.shaderEngineCount * cores.shaderArraysPerEngineCount * cores.computeUnitsPerShaderArray)
        return _USUAL_MULTIPROCESSORS

    def open(self) -> api.Functions:
        """Makes a logical device with one queue, and with every feature that kernels can use."""
        wanted = [group.structure(**{name: name in self.features for name in group.names}) for group in self._groups]
        extensions = [group.extension.encode() for group in self._groups if not self._is_core(group)]
        queue = vk.DeviceQueueCreateInfo(queueFamilyIndex=self.family, queueCount=1, pQueuePriorities=ctypes.c_float(1))
        description = vk.DeviceCreateInfo(
            pNext=vk.chain(wanted),
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=vk.array(ctypes.c_char_p, extensions),
        )
        self.instance.call("vkCreateDevice", self.handle, description, None, handle := ctypes.c_void_p())
        return api.Functions(handle.value, self.instance.address("vkGetDeviceProcAddr"))


@functools.cache
def _survey(instance: api.Functions) -> list[Adapter]:
    try:
        handles = api.enumerated(instance.call, "vkEnumeratePhysicalDevices", ctypes.c_void_p, instance.handle)
    except api.VulkanError:  # Some loaders fail where no driver finds a device.
        return []
    ranks = {_DISCRETE: 0, _INTEGRATED: 1, _VIRTUAL: 2}
    adapters = (Adapter(instance, handle) for handle in handles)
    return sorted(adapters, key=lambda each: (bool(each.lacks), ranks.get(each.properties.deviceType, 3)))


def adapters() -> list[Adapter]:
    """Lists the devices in the order of their numbers: discrete GPUs, integrated ones, others, and the unusable."""
    return _survey(instance) if (instance := api.instance()) else []


def why_no_device() -> str:
    return api.why_no_instance() or "no Vulkan driver sees a device"


def require(ordinal: int) -> Adapter:
    """Gives a device, or raises unless it exists and can run kernels."""
    if ordinal >= (count := len(adapters())):
        reason = f"the last Vulkan device is vulkan:{count - 1}" if count else why_no_device()
        raise SetupError(f"vulkan:{ordinal} is needed, but {reason}; `rutile doctor` says more")
    if (adapter := adapters()[ordinal]).lacks:
        raise SetupError(f"vulkan:{ordinal} is {adapter.name}, which lacks {', '.join(adapter.lacks)}")
    return adapter
