"""An eager device that logs each operator call of the model, and the lines of Python that led to it."""

from __future__ import annotations

import dataclasses
import json
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from workbench.backends.protocol import Tensors
from workbench.graph.ir import leaves, replace
from workbench.graph.tracing.tap import Pin, to_host
from workbench.graph.tracing.watch import Call, is_users_file
from workbench.numerics.layout import Layout, as_real
from workbench.worker.device import DeviceProgram
from workbench.worker.models import held_tensors

CALLS = "calls"  # the fact that holds the log, as JSON
OUTPUT = "output"  # The log ends with one entry of this name for each output.
Line = tuple[str, int]

_TRANSFERS = ("to", "_to_copy", "copy_", "lift_fresh", "detach", "detach_")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_MOST_LINES = 1000  # that are kept before one call
_PROJECTIONS = (1.0, 2.3, 3.7)  # frequencies that share no period


@dataclass(frozen=True)
class LoggedCall:
    op: str
    module: str
    arguments: str  # the same on every device
    source: Line
    lines: Sequence[Line] = ()  # of the model's code, that ran since the call before
    sketch: Sequence[float] = ()  # its result's norm and a few projections, which tell how far two results are apart
    # Where each tensor that it takes is from: the number of a call in the log, a weight's path, or "" if unknown.
    operands: Sequence[int | str] = ()
    stayed_on_device: bool = False  # The CPU has no kernel for it.
    raised: bool = False  # The run ended with its error. With no `op`, it was the model's Python that raised.

    @classmethod
    def read(cls, facts: Mapping[str, str]) -> list[LoggedCall]:
        return [
            cls(**{**each, "source": tuple(each["source"]), "lines": list(map(tuple, each["lines"]))})
            for each in json.loads(facts[CALLS])
        ]


@dataclass(frozen=True)
class CallLog:
    eager_device: str
    cpu_kernels: bool = False  # The tensors are on the device, but the CPU computes each operator.
    as_if_compiled: bool = False  # torch.compiler.is_compiling() is true.
    as_if_exported: bool = False  # So is torch.compiler.is_exporting().

    def describe(self) -> Mapping[str, str]:
        return {"engine": f"torch {torch.__version__}, eager", "device": self.eager_device}

    def load(self, model: nn.Module, inputs: Tensors) -> _Logged:
        return _Logged(self, DeviceProgram(model, self.eager_device))


class _Logged:
    def __init__(self, settings: CallLog, program: DeviceProgram) -> None:
        self.settings, self.program = settings, program
        self.calls: list[LoggedCall] = []
        self.lines: list[Line] = []
        self.origins = WeakIdKeyDictionary()  # of tensors, as `operands` gives them
        self.failed: tuple[Exception, LoggedCall] | None = None

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        self.calls, self.lines = [], []
        self.origins = WeakIdKeyDictionary()
        for path, tensor in held_tensors(self.program.model).items():
            self.origins[tensor] = path
        with _compiler_flags(self.settings), _tracing(self._trace):
            try:
                outputs = self.program.run(inputs, self._handle)
            except Exception as error:
                self.calls.append(self._raising(error))
                raise
        self.calls += [LoggedCall(OUTPUT, "", "", ("", 0), self.lines, _sketch(tensor)) for tensor in outputs]
        return outputs

    def _raising(self, error: Exception) -> LoggedCall:
        """The call that this error came out of, or else the innermost line of the model's that it passed."""
        if self.failed and self.failed[0] is error:
            return self.failed[1]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [(frame.filename, frame.lineno or 0) for frame in frames if _is_the_models(frame.filename)]
        return LoggedCall("", "", "", lines[-1] if lines else ("", 0), raised=True)

    def facts(self) -> Mapping[str, str]:
        return {CALLS: json.dumps([vars(call) for call in self.calls])}

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        file = frame.f_code.co_filename
        if event == "call" and not _is_the_models(file):
            return None
        if event == "line" and len(self.lines) < _MOST_LINES:
            self.lines.append((file, frame.f_lineno))
        return self._trace

    def _handle(self, call: Call) -> object:
        # A kernel may be written in Python too, and its lines are not the model's.
        with _tracing(None):
            logged = LoggedCall(call.site.op, call.site.module, _spell_arguments(call), call.source, self.lines)
            try:
                result, stayed = self._compute(call)
                self.program.synchronize()
            except Exception as error:
                self.failed = error, dataclasses.replace(logged, raised=True)  # The model may yet catch it.
                raise
            operands = [self.origins.get(tensor, "") for tensor in leaves((call.args, call.kwargs), torch.Tensor)]
            origin: int | str = len(self.calls)
            if call.site.short_op in _TRANSFERS and not _changes_dtype(call, result):
                origin = operands[-1] if operands else ""
            else:
                self.calls.append(
                    dataclasses.replace(logged, sketch=_sketch(result), operands=operands, stayed_on_device=stayed)
                )
                self.lines = []
            for tensor in leaves(result, torch.Tensor):
                self.origins[tensor] = origin
            return result

    def _compute(self, call: Call) -> tuple[object, bool]:
        places = [tensor.device for tensor in call.tensors] + list(leaves((call.args, call.kwargs), torch.device))
        is_on_device = any(place.type != "cpu" for place in places)
        if not self.settings.cpu_kernels or not is_on_device or call.site.short_op in _TRANSFERS:
            return call.run(), False
        try:
            return Pin([call.site], self.settings.eager_device)(call), False
        except NotImplementedError:
            return call.run(), True


def _is_the_models(file: str) -> bool:
    # "<string>" is code that Python generates, such as a dataclass's __init__.
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen", "<string>")) and "site-packages" not in file
    return is_users_file(file) and not is_standard and file != __file__


def _changes_dtype(call: Call, result: object) -> bool:
    return isinstance(result, torch.Tensor) and any(tensor.dtype != result.dtype for tensor in call.tensors)


def _spell_arguments(call: Call) -> str:
    def spell(value: object) -> str:
        if isinstance(value, torch.Tensor):
            return str(Layout.dense(value.shape, value.dtype))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(spell, value))}]"
        return value if isinstance(value, str) else repr(value)

    args, kwargs = replace((call.args, call.kwargs), torch.device, lambda _: "device")
    return ", ".join([*map(spell, args), *(f"{name}={spell(value)}" for name, value in kwargs.items())])


def _sketch(result: object) -> list[float]:
    tensor = next(leaves(result, torch.Tensor), None)
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return []
    values = as_real(to_host(tensor)).flatten().double().nan_to_num(0.0, 0.0, 0.0)
    places = torch.arange(len(values), dtype=torch.float64)
    return [values.norm().item(), *(values.dot((places * each).cos()).item() for each in _PROJECTIONS)]


@contextmanager
def _tracing(function: Any) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


@contextmanager
def _compiler_flags(settings: CallLog) -> Iterator[None]:
    """torch.export sets these same two flags while it runs the model's Python."""
    before = torch.compiler._is_compiling_flag, torch.compiler._is_exporting_flag
    torch.compiler._is_compiling_flag = settings.as_if_compiled or settings.as_if_exported
    torch.compiler._is_exporting_flag = settings.as_if_exported
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag, torch.compiler._is_exporting_flag = before
