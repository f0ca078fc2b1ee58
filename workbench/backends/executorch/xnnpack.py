"""ExecuTorch's XNNPACK delegate."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import nn
from torch.export import ExportedProgram

from workbench.backends.executorch.blocklist import blocklist_workarounds, check_names, mark_blocked
from workbench.backends.executorch.runtime import ExecuTorch
from workbench.backends.protocol import WARM_UP
from workbench.backends.pytorch.exported import edge_names, name_list
from workbench.backends.quantizers import XnnpackInt8

if TYPE_CHECKING:
    from executorch.exir.backend.partitioner import Partitioner

_PARTITIONER = "executorch.backends.xnnpack.partition.xnnpack_partitioner"


@dataclass(frozen=True)
class Xnnpack(ExecuTorch):
    blocklist: str | Sequence[str] = ()  # operators to leave to ExecuTorch's own kernels: "gelu+avg_pool2d"

    name: ClassVar = "executorch-xnnpack"
    kernels: ClassVar = "XNNPACK"
    delegate: ClassVar = "XnnpackBackend"
    build_imports: ClassVar = (*ExecuTorch.build_imports, _PARTITIONER, f"{WARM_UP}.xnnpack")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_names(self.blocklist)

    def before_lowering(self, program: ExportedProgram) -> ExportedProgram:
        if self._may_be_quantized:
            program = mark_blocked(program, names=self._may_be_quantized)
        return program

    quantizers: ClassVar = {"int8": XnnpackInt8()}

    def partitioners(self) -> list[Partitioner]:
        from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        if not self.blocklist:
            return [XnnpackPartitioner()]
        configs = [c for c in ALL_PARTITIONER_CONFIGS if c.target_name.split(".")[0] not in self._edge_names]
        return [XnnpackPartitioner(configs)]

    @property
    def _blocked(self) -> list[str]:
        return name_list(self.blocklist)

    @property
    def _edge_names(self) -> list[str]:
        return edge_names(self._blocked)

    @property
    def _may_be_quantized(self) -> list[str]:
        return [name for name in self._blocked if name == "linear"]

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        return [*blocklist_workarounds(self, self._blocked, ops), *super().workarounds(ops)]

    def adapt(self, model: nn.Module) -> tuple[nn.Module, str] | None:
        if not any(map(_has_finer_group_scales, model.parameters())):
            return None
        model = copy.deepcopy(model)
        weights: list[Any] = list(filter(_has_finer_group_scales, model.parameters()))
        for weight in weights:
            weight.scale = weight.scale.bfloat16().to(weight.scale.dtype)
        return (
            model,
            "XNNPACK stores 4-bit group scales in bfloat16, so they were rounded to that for the reference too.",
        )


def _has_finer_group_scales(weight: Any) -> bool:
    scale = getattr(weight, "scale", None)
    # One group a row is stored the same way, and where it is not, rounding for both sides does no harm.
    grouped = isinstance(scale, torch.Tensor) and hasattr(weight, "block_size")
    return grouped and not torch.equal(weight.scale, weight.scale.bfloat16().to(weight.scale.dtype))
