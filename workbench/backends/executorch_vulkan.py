"""ExecuTorch's Vulkan delegate. Any wheel can export for it, but running takes a runtime built from source."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch

from workbench.backends.executorch import ExecuTorch
from workbench.backends.exported import edge_names, name_list
from workbench.backends.protocol import EngineInfo, Program, Switch
from workbench.environment import software_vulkan, vulkan
from workbench.results.errors import InputError, UnavailableError

_PARTITIONER = "executorch.backends.vulkan.partitioner.vulkan_partitioner"
_SCHEMA = "executorch.backends.vulkan.serialization.vulkan_graph_schema"
_ENUMS = {
    "storage": (
        "storage_type_override",
        "VkStorageType",
        {n: n.upper() for n in ("buffer", "texture_3d", "texture_2d")},
    ),
    "layout": (
        "memory_layout_override",
        "VkMemoryLayout",
        {n: f"TENSOR_{n.upper()}_PACKED" for n in ("width", "height", "channels")},
    ),
}
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")  # the runtime's own order


@dataclass(frozen=True)
class ExecuTorchVulkan(ExecuTorch):
    force_fp16: bool = False
    storage: str | None = None
    layout: str | None = None
    blocklist: str | Sequence[str] = ()

    name: ClassVar = "executorch-vulkan"
    delegate: ClassVar = "VulkanBackend"
    build_imports: ClassVar = (*ExecuTorch.build_imports, _PARTITIONER)

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, (_, _, members) in _ENUMS.items():
            if getattr(self, option) not in (None, *members):
                raise InputError(f"{option}={getattr(self, option)} is unknown. Use one of: {', '.join(members)}.")
        if self.force_fp16 not in (True, False):
            raise InputError(f"force_fp16={self.force_fp16} is neither true nor false.")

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

    def partitioners(self) -> list[Any]:
        _cache_patterns()
        schema, edge = import_module(_SCHEMA), import_module("executorch.exir.dialects._ops").ops.edge.aten
        options = {**self._plain_options(), **{k: getattr(getattr(schema, e), m) for k, e, m in self._enum_options()}}
        blocked = [getattr(getattr(edge, name), overload) for name, overload in self._blocked()]
        return [import_module(_PARTITIONER).VulkanPartitioner(options, operator_blocklist=blocked)]

    def partitioner_source(self) -> tuple[str, str]:
        imports = f"from {_PARTITIONER} import VulkanPartitioner\n"
        options = [f"{key!r}: {value}" for key, value in self._plain_options().items()]
        for key, enum, member in self._enum_options():
            imports += f"from {_SCHEMA} import {enum}\n"
            options.append(f"{key!r}: {enum}.{member}")
        arguments = [f"{{{', '.join(options)}}}"] if options else []
        if self.blocklist:
            imports += "from executorch.exir.dialects._ops import ops\n"
            arguments.append(f"operator_blocklist=[{', '.join(f'ops.edge.aten.{n}.{o}' for n, o in self._blocked())}]")
        return imports, f"VulkanPartitioner({', '.join(arguments)})"

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        names = edge_names(ops)
        changes: list[tuple[str, dict[str, Any]]] = [
            (f"Keep {', '.join(names)} out of Vulkan", {"blocklist": [*name_list(self.blocklist), *names]}),
            ("Store tensors in buffers", {"storage": "buffer"}),
        ]
        own = [(title, dataclasses.replace(self, **change).recipe()) for title, change in changes[not ops :]]
        return [*own, *super().workarounds(ops)]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        off = Switch("precision", "turning force_fp16 off", {"force_fp16": False}, code='options["force_fp16"] = False')
        return [off] if self.force_fp16 else []

    def _plain_options(self) -> dict[str, Any]:
        # The override alone moves no tensor in 1.4; limits that no texture fits do.
        limits = {"texture_limits": (1, 1, 1)} if self.storage == "buffer" else {}
        return {**({"force_fp16": True} if self.force_fp16 else {}), **limits}

    def _enum_options(self) -> list[tuple[str, str, str]]:
        chosen = {option: getattr(self, option) for option in _ENUMS}
        return [
            (key, enum, members[chosen[option]]) for option, (key, enum, members) in _ENUMS.items() if chosen[option]
        ]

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
    patterns = getattr(import_module("executorch.backends.vulkan.patterns"), "fusable_patterns", {})
    for entry in patterns.values():
        if getattr(entry, "get_graphs_fn", None):
            entry.get_graphs_fn = functools.cache(entry.get_graphs_fn)
