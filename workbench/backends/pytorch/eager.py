"""Eager torch on any device: cpu, cuda, mps, xpu, or a vendor's PrivateUse1 plugin."""

from __future__ import annotations

import contextlib
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from workbench.backends.protocol import ONE_THREAD, EngineInfo, LoweringPhase, Program, Switch, Tensors, check_switch
from workbench.backends.pytorch.exported import short_names
from workbench.backends.pytorch.tf32 import allow_tf32, fixed_tf32, tf32_facts, tf32_switches
from workbench.backends.recipes.keeping_off import KeepsOff, Variables
from workbench.backends.recipes.printer import print_recipe
from workbench.results.errors import UnavailableError
from workbench.results.issue_forms import FORMS
from workbench.worker.device import DeviceProgram

Function = Callable[..., object]
Arguments = Sequence[torch.Tensor]

_IN_TORCH = ("cpu", "cuda", "mps", "xpu")  # any other device is a vendor's
_VENDORS_PACKAGES = (
    "torch-fl", "torch-npu", "torch-musa", "torch-mlu", "torch-gcu", "torch-xla", "torch-directml", "torch-neuronx",
    "torch-dipu", "torch-supa", "torch-sdaa", "torch-vacc", "torch-br", "flag*gems", "flag*tree", "flag*cx",
    "intel-extension-for-pytorch", "habana-torch-plugin",
)  # fmt: skip
_VENDORS_VARIABLES = (
    "FLAGOS_*", "FLAGGEMS_*", "GEMS_*", "ASCEND_*", "ACL_*", "NPU_*", "MUSA_*", "MLU_*", "CNNL_*", "XLA_*", "PJRT_*",
    "TASK_QUEUE_ENABLE",
)  # fmt: skip

_POOLING = "turning off memory pooling"
_BLOCKING = "blocking kernel launches"
# The variables are those that each plugin reads.
_SWITCHES = {
    "cuda": [
        Switch("memory", _POOLING, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
        Switch("race", _BLOCKING, env={"CUDA_LAUNCH_BLOCKING": "1"}),
    ],
    "npu": [
        Switch("memory", _POOLING, env={"PYTORCH_NO_NPU_MEMORY_CACHING": "1"}),
        Switch("race", _BLOCKING, env={"ASCEND_LAUNCH_BLOCKING": "1"}),
        Switch("race", "turning off the task queue", env={"TASK_QUEUE_ENABLE": "0"}),
    ],
    "musa": [
        Switch("memory", _POOLING, env={"PYTORCH_NO_MUSA_MEMORY_CACHING": "1"}),
        Switch("race", _BLOCKING, env={"MUSA_LAUNCH_BLOCKING": "1"}),
    ],
    "mlu": [Switch("memory", _POOLING, env={"PYTORCH_NO_MLU_MEMORY_CACHING": "1"})],
    "flagos": [Switch("memory", _POOLING, env={"FLAGOS_USE_CACHING_ALLOCATOR": "0"})],
}

# What the Python function is called, where that is not the operator's name.
_FUNCTIONS = {"upsample": "interpolate", "silu_": "silu", "add_": "iadd", "mul_": "imul", "log_sigmoid": "logsigmoid"}


@dataclass(frozen=True)
class TorchDevice:
    device: str
    tf32: bool | None = None  # None leaves the device's defaults, which mostly allow it for convolutions

    needs_no_build: ClassVar = True

    def __post_init__(self) -> None:
        check_switch("tf32", self.tf32)

    @property
    def engine_info(self) -> EngineInfo:
        return EngineInfo(
            FORMS["pytorch" if self._kind in _IN_TORCH else "generic"],
            packages=("torch",),
            related_packages=_VENDORS_PACKAGES,
            variables=_VENDORS_VARIABLES,
            device=self.device,
            refusals=None,
            runs_module=True,
            safe_options=("tf32",),
        )

    @property
    def eager_device(self) -> str:
        return self.device

    @property
    def _kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def _index(self) -> int:
        return int(self.device.partition(":")[2] or 0)

    def describe(self) -> Mapping[str, str]:
        try:
            self._select_device()
            landed = torch.zeros(1).to(self.device).device
        except Exception as error:
            raise UnavailableError(
                f"torch {torch.__version__} has no usable {self.device} device here ({str(error).splitlines()[0]}). "
                "Install a torch built for it and its driver, or pass python=PATH for an environment that has them."
            ) from None
        if landed.type != self._kind:
            raise UnavailableError(f"Tensors sent to {self.device} end up on {landed}. Check the plugin.")
        self.configure()
        module = getattr(torch, self._kind, None)
        facts = {"engine": f"torch {torch.__version__}, eager", "device": device_name(self.device)}
        if self._kind == "cuda":
            facts["cuda"] = f"{torch.version.cuda or torch.version.hip}, cuDNN {torch.backends.cudnn.version()}"
        facts |= tf32_facts(self._kind)
        if getattr(module, "simulated", False):
            facts["simulated"] = "yes"
        return facts

    def _select_device(self) -> None:
        if self._index:
            # A synchronize() with no argument waits for the current device.
            getattr(getattr(torch, self._kind), "set_device", lambda index: None)(self._index)

    def configure(self) -> None:
        self._select_device()
        if self.tf32 is not None:
            allow_tf32(kind=self._kind, allowed=self.tf32 != 0)

    def load(self, model: nn.Module, inputs: Tensors) -> DeviceProgram:
        """The worker moves the tensors itself, so that it can watch them. `_load_plainly` does it for a script."""
        self.configure()
        return DeviceProgram(model, self.device)

    def recipe(self) -> str:
        return print_recipe(self._load_plainly)

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        if self._kind == "cpu":
            return []
        names = tuple(sorted({name for op in ops for name in _function_names(op)}))
        recipe = KeepsOff(print_recipe(self._load_on_cpu, names=names), ops, never_moved, after_call=True)
        moving = [(f"Run {', '.join(short_names(ops))} on the CPU", recipe)] if ops else []
        return [*moving, ("Synchronise after every operator", print_recipe(self._load_synchronised))]

    def _load_plainly(self, model: nn.Module, inputs: Tensors) -> Program:
        self.configure()
        model = model.to(self.device)
        return self.on_host(model)

    def on_host(self, model: Program) -> Program:
        return lambda *inputs: [y.cpu() for y in model(*[x.to(self.device) for x in inputs])]

    def _load_on_cpu(self, model: nn.Module, inputs: Tensors, *, names: Sequence[str]) -> Program:
        ran_on_cpu = set()

        class Mode(TorchFunctionMode):
            def __torch_function__(_, func: Function, types: object, args: Arguments = (), kwargs: Any = None) -> Any:
                if getattr(func, "__name__", "").strip("_") not in names:
                    return func(*args, **(kwargs or {}))
                ran_on_cpu.add(func.__name__.strip("_"))
                moved, options = tree_map_only(torch.Tensor, lambda x: x.cpu(), (args, kwargs or {}))
                result = func(*moved, **options)
                # An operator that works in place returns its first argument.
                if result is moved[0]:
                    return args[0].copy_(result)
                return tree_map_only(torch.Tensor, lambda y: y.to(self.device), result)

        mode = Mode()
        return self._load_under(model, mode)

    def _load_synchronised(self, model: nn.Module, inputs: Tensors) -> Program:
        class Mode(TorchFunctionMode):
            def __torch_function__(_, func: Function, types: object, args: Arguments = (), kwargs: Any = None) -> Any:
                result = func(*args, **(kwargs or {}))
                getattr(torch, self._kind).synchronize()
                return result

        mode = Mode()
        return self._load_under(model, mode)

    def _load_under(self, model: nn.Module, mode: TorchFunctionMode) -> Program:
        self.configure()
        model.to(self.device)

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            on_device = [x.to(self.device) for x in tensors]
            with mode:
                outputs = model(*on_device)
            return [y.cpu() for y in outputs]

        return run

    def phases(self) -> Sequence[LoweringPhase]:
        if self._kind == "cpu":
            return [LoweringPhase("eager torch on the CPU", "pytorch/pytorch", TorchDevice, vars(self))]
        project = "pytorch/pytorch" if self._kind in _IN_TORCH else f"the vendor of {self._kind}"
        return [
            LoweringPhase("eager torch on the CPU", "pytorch/pytorch", TorchDevice, {"device": "cpu"}),
            LoweringPhase(f"the kernels of {self._kind}", project, type(self), vars(self)),
        ]

    def switches(self, facts: Mapping[str, str]) -> Sequence[Switch]:
        return [ONE_THREAD, *tf32_switches(self._kind, facts), *_SWITCHES.get(self._kind, ())]


class Accelerator(TorchDevice):
    """Any torch device but the CPU."""

    @property
    def own_device(self) -> str:
        return self.device

    def narrows_to(self, facts: Mapping[str, str]) -> tuple[str | None, str]:
        return fixed_tf32(facts) or (self.engine_info.computes_in, self.engine_info.narrowed_by)


def never_moved(variables: Variables, ops: Sequence[str]) -> list[str]:
    """The mode sees Python functions, and so misses an operator that runs inside a function of another name."""
    return [op for op in ops if not _function_names(op) & variables["ran_on_cpu"]]


def _function_names(op: str) -> set[str]:
    (name,) = short_names([op])
    return {_FUNCTIONS.get(re.sub("^upsample.*", "upsample", name), name), name.strip("_")}


def device_name(device: str) -> str:
    place = torch.device(device)
    if place.type == "cpu":
        return processor_name()
    with contextlib.suppress(Exception):  # plugins offer what they like
        if place.type == "mps":
            return f"{device} ({torch.backends.mps.get_name()})"
        if place.type == "flagos":  # Its get_device_properties says "Ascend NPU" on the chips of other vendors too.
            return f"{device} (Torch-FL built for {import_module('torch_fl._build_config').ACCELERATOR})"
        return f"{device} ({getattr(torch, place.type).get_device_name(place.index or 0)})"
    return device


def processor_name() -> str:
    if sys.platform == "darwin":
        name = subprocess.run(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], capture_output=True, text=True)
        return f"CPU ({name.stdout.strip() or platform.machine()})"
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return f"CPU ({model[1] if model else platform.processor() or platform.machine()})"
