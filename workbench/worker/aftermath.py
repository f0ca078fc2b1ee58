"""Reads a model's inputs and buffers after a call. That is done from outside, so the engine gets the user's program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from workbench.graph.flat import Flat
from workbench.graph.ir import Tensors
from workbench.graph.tracing.observables import is_plain
from workbench.graph.tracing.tap import on_cpu, to_host
from workbench.graph.tracing.trace import memory_of
from workbench.numerics.layout import digest
from workbench.worker.device import upload


@dataclass(frozen=True)
class Aftermath:
    """What to look at after a call."""

    # The model changes these. Their values follow its outputs, in this order.
    changed_inputs: tuple[int, ...] = ()
    changed_buffers: tuple[str, ...] = ()
    # The model leaves these alone, and so must the engine.
    kept_inputs: tuple[int, ...] = ()
    kept_buffers: tuple[str, ...] = ()
    # The model gives these outputs in memory of their own, so that a later write to an input cannot change them.
    own_memory: tuple[int, ...] = ()
    # For an engine that returns the changed inputs first: how many outputs of the model's own follow them.
    own_outputs: int | None = None
    on_device: bool = False  # The engine works on torch tensors, so it gets inputs that are on its device already.
    needs_state: bool = False  # The call goes on from what earlier ones left in the loaded program.


class Observer:
    """Watches the calls of one loaded program. Make it before the engine gets the model, which it may wrap."""

    def __init__(self, model: nn.Module | None = None, device: str = "cpu") -> None:
        self.model = model.model if isinstance(model, Flat) else model
        self.device = device

    def call(
        self, program: Callable[[Tensors], Sequence[torch.Tensor]], inputs: Tensors, aftermath: Aftermath
    ) -> tuple[Tensors, tuple[str, ...]]:
        """The outputs, followed by what the model changes; and the names of what was changed and must not be."""
        input_hashes = {index: digest(inputs[index]) for index in aftermath.kept_inputs}
        buffer_hashes = self._hashes(aftermath.kept_buffers)
        given = upload(inputs, torch.device(self.device)) if aftermath.on_device else inputs
        outputs = list(program(given))

        now_holds = dict(enumerate(given))
        written = [index for index in now_holds if index not in aftermath.kept_inputs]
        if aftermath.own_outputs is not None and len(outputs) == len(written) + aftermath.own_outputs:
            now_holds |= {index: outputs.pop(0) for index in written}
        outputs += [to_host(now_holds[index]) for index in aftermath.changed_inputs]
        buffers = self._buffers() if aftermath.changed_buffers else {}
        outputs += [to_host(buffers[name]) for name in aftermath.changed_buffers]
        overwritten = []
        for index, known in input_hashes.items():
            if (now := digest(on_cpu(given[index]))) != known and not self._is_as_stored(
                now, inputs[index], given[index]
            ):
                overwritten.append(f"input {index}")
        after = self._hashes(aftermath.kept_buffers)
        overwritten += [f"buffer {name}" for name, known in buffer_hashes.items() if after.get(name, known) != known]
        return tuple(outputs), tuple(overwritten)

    def sharing_memory(self, outputs: Sequence[torch.Tensor], inputs: Tensors, aftermath: Aftermath) -> dict[int, str]:
        """For each output that should have memory of its own and has not, the name of what it shares that with."""
        if not aftermath.own_memory:
            return {}
        others = {f"input {index}": tensor for index, tensor in enumerate(inputs)}
        if self.model:
            others |= {f"buffer {name}": tensor for name, tensor in self.model.named_buffers()}
            others |= {f"the weight {name}": tensor for name, tensor in self.model.named_parameters()}
        owners = {memory_of(tensor): name for name, tensor in others.items() if is_plain(tensor) and tensor.numel()}
        own = {index: outputs[index] for index in aftermath.own_memory if index < len(outputs)}
        memories = {index: memory_of(tensor) for index, tensor in own.items() if is_plain(tensor)}
        return {index: owners[memory] for index, memory in memories.items() if memory in owners}

    def _is_as_stored(self, now: str, original: torch.Tensor, given: torch.Tensor) -> bool:
        """A device may store a tensor in fewer bits, such as float64 as float32. That is not the call's doing."""
        return given.device != original.device and now == digest(to_host(original.to(given.device)))

    def _buffers(self) -> dict[str, torch.Tensor]:
        return dict(self.model.named_buffers(remove_duplicate=False)) if self.model else {}

    def _hashes(self, names: Sequence[str]) -> dict[str, str]:
        buffers = self._buffers() if names else {}
        copies = ((name, on_cpu(buffers[name])) for name in names if name in buffers)
        return {name: digest(tensor) for name, tensor in copies if is_plain(tensor)}
