"""ExecuTorch's Vulkan delegate. Any wheel can export for it, but running takes a runtime built from source."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from packaging.version import Version
from torch import nn
from torch.export import ExportedProgram

from workbench.backends.executorch.blocklist import KEPT_OFF, check_names, mark_blocked, still_delegated
from workbench.backends.executorch.runtime import ExecuTorch
from workbench.backends.protocol import EngineInfo, Program, Switch, Tensors, check_switch
from workbench.backends.pytorch.exported import installed_version, name_list
from workbench.backends.quantizers import VulkanInt8
from workbench.backends.recipes.keeping_off import KeepsOff
from workbench.environment import vulkan
from workbench.environment.software_vulkan import FOLDER_IN_CACHE
from workbench.environment.vulkan_routes import Route, routes
from workbench.results.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from executorch.exir.backend.partitioner import Partitioner
    from executorch.exir.schema import ExecutionPlan

_PARTITIONER = "executorch.backends.vulkan.partitioner.vulkan_partitioner"
_CHOICES = {"storage": ("buffer", "texture_3d", "texture_2d"), "layout": ("width", "height", "channels")}
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")  # the runtime's own order
_FIRST_TO_CHOOSE = (1, 4)  # Earlier runtimes take the first device, and have no ETVK_DEVICE_INDEX.
_DOWNCASTS = {"int64": "int32", "float64": "float32"}  # by the option downcast_64_bit, which is on by default
# The longest side of a texture: what the export assumes, and the least that ExecuTorch expects of a GPU.
_USUAL_SIDE, _SMALL_SIDE = 16384, 2048
_READ_BY_THE_RUNTIME = ("require_dynamic_shapes", "warmup_execute_after_compile")  # Python only passes them on.
_OWN_OPTIONS = {"force_fp16": "force_fp16", "storage_type_override": "storage", "memory_layout_override": "layout"}


@dataclass(frozen=True)
class ExecuTorchVulkan(ExecuTorch):
    force_fp16: bool = False
    storage: str | None = None
    layout: str | None = None
    blocklist: str | Sequence[str] = ()
    small_texture_limits: bool = False
    compile_options: Mapping[str, object] | None = None  # further ones, as VulkanPartitioner takes them

    name: ClassVar = "executorch-vulkan"
    kernels: ClassVar = "Vulkan"
    delegate: ClassVar = "VulkanBackend"
    build_imports: ClassVar = (*ExecuTorch.build_imports, _PARTITIONER)
    quantizers: ClassVar = {"int8": VulkanInt8()}

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, members in _CHOICES.items():
            if getattr(self, option) not in (None, *members):
                raise InputError(f"{option}={getattr(self, option)} is unknown. Use one of: {', '.join(members)}.")
        check_switch("force_fp16", self.force_fp16)
        check_switch("small_texture_limits", self.small_texture_limits)
        check_names(self.blocklist)
        if not isinstance(self.compile_options, Mapping | None):
            raise InputError("compile_options must be a dict, such as compile_options={'skip_bool_tensors': True}.")
        for key, value in (self.compile_options or {}).items():
            _check_compile_option(key, value)

    @property
    def engine_info(self) -> EngineInfo:
        info = dataclasses.replace(
            super().engine_info,
            computes_in="float16" if self.force_fp16 else None,
            narrowed_by="the option force_fp16",
            dtype_changes=_DOWNCASTS if self._options.get("downcast_64_bit", True) else {},
        )
        here = dataclasses.replace(info, device="vulkan", device_variables=("ETVK_DEVICE_INDEX", "*_VISIBLE_DEVICES"))
        return info if self.via else here

    def describe(self) -> Mapping[str, str]:
        _check_known_here(self.compile_options or {})
        facts = self._describe_device()
        limits = re.fullmatch(r".* (\d+) in 3D", facts.get(vulkan.TEXTURE_LIMITS, ""))
        if limits and int(limits[1]) < self._longest_side:
            facts["Textures may be too large"] = (
                f"The export allows a side of {self._longest_side}, but the device only {limits[1]}, and the runtime "
                "does not check. small_texture_limits=true keeps within that."
            )
        return facts

    def _describe_device(self) -> dict[str, str]:
        if self.via:
            facts = dict(super().describe())
            if self.via == "ssh" and "Vulkan device" in facts:
                facts["device"] = f"{facts['Vulkan device']}, over ssh"
            return facts
        facts = dict(super().describe())
        chosen = _chosen_by_the_runtime(_route().devices, installed_version("executorch", self.name))
        return {**facts, **chosen.facts(), "device": chosen.facts()["Vulkan device"]}

    def open(self, folder: Path) -> Program:
        self._find_vulkan()
        return super().open(folder)

    _load_in_any_runner = ExecuTorch._load_in_runner  # A recipe cannot hold a call of super().

    def _load_in_runner(self, pte: bytes, plan: ExecutionPlan) -> Program:
        self._find_vulkan()
        return self._load_in_any_runner(pte, plan)

    def _find_vulkan(self) -> None:
        if self._needs_our_loader:
            _use_our_vulkan(with_driver=self._needs_our_driver)

    @property
    def _needs_our_loader(self) -> bool:
        with contextlib.suppress(UnavailableError):  # `describe` says so, and a recipe needs no device.
            return not self.via and _route().own_loader
        return False

    @property
    def _needs_our_driver(self) -> bool:
        return _route().own_driver

    def build(self, model: nn.Module, inputs: Tensors, folder: Path) -> None:
        _cache_patterns()
        super().build(model, inputs, folder)

    def before_lowering(self, program: ExportedProgram) -> ExportedProgram:
        if self.blocklist:
            program = mark_blocked(program, names=self._blocked)
        return program

    def partitioners(self) -> list[Partitioner]:
        from executorch.backends.vulkan.op_registry import vulkan_supported_ops
        from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
        from executorch.backends.vulkan.serialization.vulkan_graph_schema import VkMemoryLayout, VkStorageType

        options: dict[str, object] = self._options
        if self.storage:
            options["storage_type_override"] = getattr(VkStorageType, self._storage_member)
        if self.storage == "buffer":
            # The override alone moves no tensor in 1.4; limits that no texture fits do.
            options["texture_limits"] = (1, 1, 1)
        if self.layout:
            options["memory_layout_override"] = getattr(VkMemoryLayout, self._layout_member)
        if not self.blocklist:
            return [VulkanPartitioner(options)]
        blocked = [
            op
            for op in vulkan_supported_ops
            if getattr(op, "__name__", "").removeprefix("aten.").split(".")[0] in self._blocked
        ]
        # The partitioner takes a fused pattern before it looks at the operators' list, but not at the modules'.
        return [VulkanPartitioner(options, operator_blocklist=blocked, nn_module_blocklist=[KEPT_OFF])]

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        names = list(dict.fromkeys(name_list(ops)))
        own: list[tuple[str, str]] = []
        if self._longest_side > _SMALL_SIDE:  # first, since it names the cause where the others would only avoid it
            title = f"Keep textures within {_SMALL_SIDE} a side, as many desktop GPUs need"
            own.append((title, dataclasses.replace(self, small_texture_limits=True).recipe()))
        if ops:
            blocking = dataclasses.replace(self, blocklist=[*self._blocked, *names])
            own.append((f"Keep {', '.join(names)} out of Vulkan", KeepsOff(blocking.recipe(), ops, still_delegated)))
        own.append(("Store tensors in buffers", dataclasses.replace(self, storage="buffer").recipe()))
        return [*own, *super().workarounds(ops)]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        off = Switch("precision", "turning force_fp16 off", {"force_fp16": False}, code='options["force_fp16"] = False')
        found = [off] if self.force_fp16 else []
        if not self._options.get("skip_memory_planning"):
            options = {"compile_options": {**(self.compile_options or {}), "skip_memory_planning": True}}
            code = 'options["skip_memory_planning"] = True'
            found.append(Switch("memory", "turning off memory planning", options, code=code))
        return found

    @property
    def _options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"force_fp16": True} if self.force_fp16 else {}
        options |= self.compile_options or {}
        if options.pop("small_texture_limits", False) or self.small_texture_limits:
            # Every release takes the limits themselves, where only the newer ones know this option.
            given = options.get("texture_limits", (_SMALL_SIDE,) * 3)
            options["texture_limits"] = tuple(min(side, _SMALL_SIDE) for side in given)
        return options

    @property
    def _longest_side(self) -> int:
        return 1 if self.storage == "buffer" else int(max(self._options.get("texture_limits", [_USUAL_SIDE])))

    @property
    def _storage_member(self) -> str:
        return str(self.storage).upper()

    @property
    def _layout_member(self) -> str:
        return f"TENSOR_{self.layout}_PACKED".upper()

    @property
    def _blocked(self) -> list[str]:
        return name_list(self.blocklist)


def _check_compile_option(key: str, value: object) -> None:
    """The partitioner drops a value of another type than it expects, and says nothing."""
    if key in _OWN_OPTIONS:
        raise InputError(f"Pass {_OWN_OPTIONS[key]}= in place of {key} in compile_options.")
    if key == "external_constants_max_data_bytes":
        raise InputError(
            f"{key} only moves the weights into .ptd files, and changes no result. Leave it out, or export the model "
            "yourself and pass file=, with its .ptd files beside it."
        )
    if key == "texture_limits":
        wanted = "three positive whole numbers"
        fits = isinstance(value, list | tuple) and len(value) == 3 and all(type(x) is int and x > 0 for x in value)
    elif str(key).endswith(("_limit", "_bytes")):
        wanted = "a positive whole number"
        fits = type(value) is int and value > 0
    else:
        wanted = "True or False"
        fits = isinstance(value, bool)
    if not fits:
        raise InputError(f"In compile_options, {key} is {value!r}. It must be {wanted}.")


def _check_known_here(options: Mapping[str, object]) -> None:
    """It ignores an unknown option too. No release lists its options, so the installed source is asked."""
    modules = (_PARTITIONER, "executorch.backends.vulkan.vulkan_preprocess") if options else ()
    source = "".join(inspect.getsource(import_module(name)) for name in modules)
    known = {
        "small_texture_limits",
        "texture_limits",
        *_READ_BY_THE_RUNTIME,
        *re.findall(r'options\.get\(\s*"(\w+)"', source),
    }
    known -= {*_OWN_OPTIONS, "texture_limits_x", "texture_limits_y", "texture_limits_z"}
    if unknown := sorted(map(str, options.keys() - known)):
        raise InputError(
            f"This ExecuTorch has no Vulkan compile option {unknown[0]}. It has: {', '.join(sorted(known))}."
        )


def _chosen_by_the_runtime(devices: Sequence[vulkan.Device], release: str) -> vulkan.Device:
    if Version(release).release < _FIRST_TO_CHOOSE:
        return devices[0]
    index = os.environ.get("ETVK_DEVICE_INDEX", "")
    if index.isdigit() and int(index) < len(devices):
        return devices[int(index)]
    return min(devices, key=lambda d: next(i for i, kind in enumerate(_PREFERENCE) if d.type.startswith(kind)))


def _use_our_vulkan(*, with_driver: bool) -> None:
    """For the runner, which inherits this process's variables."""
    # A Vulkan loader and Mesa's lavapipe from conda-forge. Without them, the system's are used.
    mesa = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache") + "/" + FOLDER_IN_CACHE
    if os.path.isdir(mesa):
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), mesa + "/lib"]))
        if with_driver:
            os.environ["VK_DRIVER_FILES"] = mesa + "/lavapipe.json"


@functools.cache
def _route() -> Route:
    return routes()[0]


@functools.cache
def _cache_patterns() -> None:
    """Each lowering would export the partitioner's own patterns again, which takes three quarters of its time."""
    from executorch.backends.vulkan import patterns

    for entry in getattr(patterns, "fusable_patterns", {}).values():
        if getattr(entry, "get_graphs_fn", None):
            entry.get_graphs_fn = functools.cache(entry.get_graphs_fn)
