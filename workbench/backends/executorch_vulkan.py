"""ExecuTorch's Vulkan delegate. Any wheel can export for it, but running takes a runtime built from source."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import nn

from workbench.backends.executorch import ExecuTorch
from workbench.backends.exported import edge_names, name_list
from workbench.backends.protocol import EngineInfo, Program, Switch, Tensors, check_switch
from workbench.environment import software_vulkan, vulkan
from workbench.results.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from executorch.exir.backend.partitioner import Partitioner

_PARTITIONER = "executorch.backends.vulkan.partitioner.vulkan_partitioner"
_CHOICES = {"storage": ("buffer", "texture_3d", "texture_2d"), "layout": ("width", "height", "channels")}
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")  # the runtime's own order


@dataclass(frozen=True)
class ExecuTorchVulkan(ExecuTorch):
    force_fp16: bool = False
    storage: str | None = None
    layout: str | None = None
    blocklist: str | Sequence[str] = ()

    name: ClassVar = "executorch-vulkan"
    kernels: ClassVar = "Vulkan"
    delegate: ClassVar = "VulkanBackend"
    build_imports: ClassVar = (*ExecuTorch.build_imports, _PARTITIONER)

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, members in _CHOICES.items():
            if getattr(self, option) not in (None, *members):
                raise InputError(f"{option}={getattr(self, option)} is unknown. Use one of: {', '.join(members)}.")
        check_switch("force_fp16", self.force_fp16)

    @property
    def engine_info(self) -> EngineInfo:
        info = dataclasses.replace(
            super().engine_info,
            computes_in="float16" if self.force_fp16 else None,
            dtype_changes={"int64": "int32", "float64": "float32"},  # the option downcast_64_bit, on by default
        )
        here = dataclasses.replace(info, device="vulkan", device_variables=("ETVK_DEVICE_INDEX", "*_VISIBLE_DEVICES"))
        return info if self.via else here

    def describe(self) -> Mapping[str, str]:
        if self.via:
            facts = dict(super().describe())
            if self.via == "ssh" and "Vulkan device" in facts:
                facts["device"] = f"{facts['Vulkan device']}, over ssh"
            return facts
        devices = _devices_here()
        facts = dict(super().describe())
        if not devices:
            raise UnavailableError(
                "There is no Vulkan device here. Install your GPU's driver, or Mesa's software one: "
                "workbench backends --install-software-vulkan"
            )
        chosen = min(devices, key=lambda d: next(i for i, kind in enumerate(_PREFERENCE) if d.type.startswith(kind)))
        index = os.environ.get("ETVK_DEVICE_INDEX", "")
        chosen = devices[int(index)] if index.isdigit() and int(index) < len(devices) else chosen
        return {**facts, **chosen.facts(), "device": chosen.facts()["Vulkan device"]}

    def open(self, folder: Path) -> Program:
        if not self.via:
            _devices_here()
        return super().open(folder)

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        _cache_patterns()
        super().build(model, inputs, folder)

    def partitioners(self) -> list[Partitioner]:
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
        from executorch.backends.vulkan.serialization.vulkan_graph_schema import VkMemoryLayout, VkStorageType
        from executorch.exir.dialects._ops import ops

        options: dict[str, object] = {"force_fp16": True} if self.force_fp16 else {}
        if self.storage:
            options["storage_type_override"] = getattr(VkStorageType, self._storage_member)
        if self.storage == "buffer":
            # The override alone moves no tensor in 1.4; limits that no texture fits do.
            options["texture_limits"] = (1, 1, 1)
        if self.layout:
            options["memory_layout_override"] = getattr(VkMemoryLayout, self._layout_member)
        if not self.blocklist:
            return [VulkanPartitioner(options)]
        blocked = [getattr(getattr(ops.edge.aten, name), overload) for name, overload in self._blocked]
        return [VulkanPartitioner(options, operator_blocklist=blocked)]

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        names = edge_names(ops)
        blocking = dataclasses.replace(self, blocklist=[*name_list(self.blocklist), *names])
        own = [(f"Keep {', '.join(names)} out of Vulkan", blocking.recipe())] if ops else []
        own.append(("Store tensors in buffers", dataclasses.replace(self, storage="buffer").recipe()))
        return [*own, *super().workarounds(ops)]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        off = Switch("precision", "turning force_fp16 off", {"force_fp16": False}, code='options["force_fp16"] = False')
        return [off] if self.force_fp16 else []

    @property
    def _storage_member(self) -> str:
        return str(self.storage).upper()

    @property
    def _layout_member(self) -> str:
        return f"TENSOR_{self.layout}_PACKED".upper()

    @property
    def _blocked(self) -> list[tuple[str, str]]:
        found = []
        for name in name_list(self.blocklist):
            if not hasattr(torch.ops.aten, name):
                raise InputError(f"blocklist names {name}, which is no ATen operator. Write names such as gelu+linear.")
            found += [
                (name, o) for o in getattr(torch.ops.aten, name).overloads() if o in ("default", "Tensor", "vec", "dim")
            ]
        return found


def _devices_here() -> Sequence[vulkan.Device]:
    """Falls back on the software driver that the workbench installed, by setting this process's variables."""
    devices, software = vulkan.devices(), software_vulkan.installed()
    if devices or software is None or {"VK_DRIVER_FILES", "VK_ICD_FILENAMES"} & os.environ.keys():
        return devices
    os.environ["VK_DRIVER_FILES"] = str(software.manifest)
    libraries = [os.environ.get("LD_LIBRARY_PATH"), str(software.loader.parent)]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    return software.survey().devices


@functools.cache
def _cache_patterns() -> None:
    """Each lowering would export the partitioner's own patterns again, which takes three quarters of its time."""
    from executorch.backends.vulkan import patterns

    for entry in getattr(patterns, "fusable_patterns", {}).values():
        if getattr(entry, "get_graphs_fn", None):
            entry.get_graphs_fn = functools.cache(entry.get_graphs_fn)
