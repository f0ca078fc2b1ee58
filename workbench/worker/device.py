"""A model that runs eagerly on a torch device."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.graph.ir import Tensors
from workbench.graph.state import buffers_stay_shared
from workbench.graph.tracing.tap import to_host
from workbench.graph.tracing.watch import Call, Kwargs, watching
from workbench.numerics.layout import Layout, digest, restride
from workbench.worker.models import held_tensors

_POISONED_COPIES = 3  # of each block, since the allocator may hand out any free one of that size
# tensor_split and pack_padded_sequence take their sizes on the CPU, whatever the device, and say so in these words.
_WANTS_SIZES_ON_HOST = re.compile("sections to be on cpu|should be a 1D CPU int64 tensor")


class DeviceProgram:
    def __init__(self, model: nn.Module, device: str) -> None:
        self.device = torch.device(device)
        self.originals = {
            path: tensor.detach()
            for path, tensor in held_tensors(model).items()
            if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.device.type == "cpu"
        }
        with buffers_stay_shared(model):
            self.model = model.to(self.device)
        self._sizes_stay_on_host = False
        self._earlier: list[tuple[torch.Tensor, str]] = []  # the last call's outputs, and their hashes
        self._known: dict[str, str] | None = None  # the hashes of `originals`

    @property
    def weights(self) -> list[torch.Tensor]:
        return list(held_tensors(self.model).values())

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        return self.run(inputs)

    def run(self, inputs: Tensors, handle: Callable[[Call], object] | None = None) -> Tensors:
        try:
            moved = self._upload(inputs)
            with torch.no_grad(), watching(self.model, handle) if handle else contextlib.nullcontext():
                outputs = self.model(*moved)
        except RuntimeError as error:
            if self._sizes_stay_on_host or not _WANTS_SIZES_ON_HOST.search(str(error)):
                raise
            self._sizes_stay_on_host = True
            return self.run(inputs, handle)
        self.synchronize()
        # A model with every operator tapped has gigabytes of outputs, which are fetched from a GPU one at a time.
        # Those on the CPU stay as they are too, since what they share memory with is judged.
        return tuple(tensor.detach() if tensor.is_cuda or tensor.is_cpu else to_host(tensor) for tensor in outputs)

    def _upload(self, inputs: Tensors) -> Tensors:
        stays = (self._sizes_stay_on_host and t.dtype == torch.int64 and t.dim() <= 1 for t in inputs)
        return tuple(t.cpu() if stay else upload((t,), self.device)[0] for t, stay in zip(inputs, stays, strict=True))

    def synchronize(self) -> None:
        wait = getattr(getattr(torch, self.device.type, None), "synchronize", None)
        if wait and self.device.type != "cpu":
            wait()

    def overwritten(self, inputs: Tensors) -> list[str]:
        """Run once, and name what has changed that a run must leave alone."""
        if self._known is None:
            self._known = {path: digest(tensor) for path, tensor in self.originals.items()}
        moved = self._upload(inputs)
        before = [digest(tensor) for tensor in inputs]
        with torch.no_grad():
            outputs = self.model(*moved)
        self.synchronize()
        held = held_tensors(self.model)
        changed = [f"input {i}" for i, tensor in enumerate(moved) if digest(to_host(tensor)) != before[i]]
        changed += [
            f"the weight {path.removeprefix('model.').strip('.')}"
            for path, known in self._known.items()
            if digest(to_host(held[path])) != known
        ]
        if any(digest(to_host(tensor)) != known for tensor, known in self._earlier):
            changed.append("the output of an earlier call")
        self._earlier = [(tensor, digest(to_host(tensor))) for tensor in outputs]
        return changed

    def poison(self, value: float, outputs: Sequence[Layout], arguments: Sequence[torch.Tensor]) -> None:
        """Leave `value` in the allocator's free blocks, at the sizes of an operator's outputs and likely scratch."""
        scratch = [Layout.of(tensor) for tensor in arguments[:1] if tensor.is_floating_point()]
        layouts = [*outputs, *scratch] * _POISONED_COPIES
        blocks = [torch.empty(layout.shape, dtype=layout.dtype, device=self.device) for layout in layouts]
        for block in blocks:
            block.fill_(value)

    def kernels(self, inputs: Tensors) -> list[str]:
        """The operators as the device gets them, once torch has split up the composite ones."""
        seen: dict[str, None] = {}

        class Census(TorchDispatchMode):
            def __torch_dispatch__(
                self, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Kwargs | None = None
            ) -> object:
                seen[str(op)] = None
                return op(*args, **(kwargs or {}))

        moved = self._upload(inputs)
        with torch.no_grad(), Census():
            self.model(*moved)
        return list(seen)


def upload(inputs: Tensors, device: torch.device) -> Tensors:
    """With their strides. A tensor that is on the device already is not copied."""
    return tuple(
        tensor.to(device) if Layout.of(tensor).is_dense else restride(tensor.to(device), tensor.stride())
        for tensor in inputs
    )
