"""A vendor's ExecuTorch delegate, whose partitioner has no dependable way to leave out an operator of the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest import mock

from torch import nn
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.operator_support import OperatorSupportBase

from workbench.backends.executorch.blocklist import blocklist_workarounds, check_names
from workbench.backends.executorch.runtime import ExecuTorch
from workbench.backends.protocol import Tensors
from workbench.backends.pytorch.exported import Decomposition, export, name_list

if TYPE_CHECKING:
    from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
    from executorch.exir.backend.partitioner import Partitioner

EVERYTHING = "everything"  # as the blocklist, it leaves only the delegate's own passes


@dataclass(frozen=True)
class VendorDelegate(ExecuTorch):
    """A subclass defines `to_edge` and `partitioner_classes`."""

    blocklist: str | Sequence[str] = ()  # operators to leave to ExecuTorch's own kernels: "log_sigmoid+avg_pool2d"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_names([name for name in self._blocked if name != EVERYTHING])

    def to_edge(self, program: ExportedProgram, *, verify: bool) -> EdgeProgramManager:
        """The program, lowered to the delegate. `verify` is for ExecuTorch's check of the edge program."""
        raise NotImplementedError

    def partitioner_classes(self) -> tuple[type[Partitioner], type[OperatorSupportBase]]:
        """The delegate's partitioner, and the class that it asks whether it takes a node."""
        raise NotImplementedError

    def _lower(
        self, model: nn.Module, inputs: Tensors, *, decompose: Decomposition | None = None, verify: bool = True
    ) -> ExecutorchProgramManager:
        program = export(model, inputs, decompose=decompose)
        if not self.blocklist:
            return self.to_edge(program, verify=verify).to_executorch()
        partitioner, support = self.partitioner_classes()
        is_supported = support.is_node_supported
        keeps_whole = partitioner.ops_to_not_decompose

        # An operator may be split into others before the partitioner sees it. They inherit this mark.
        for node in program.graph.nodes:
            if node.op == "call_function" and node.target.__name__.split(".")[0] in self._blocked:
                node.meta["custom"] = {**node.meta.get("custom", {}), "on_cpu": True}

        def is_offered(node: Node) -> bool:
            return False if self._blocks_everything else "on_cpu" not in node.meta.get("custom", {})

        def supported_if_offered(asked: OperatorSupportBase, modules: dict[str, nn.Module], node: Node) -> bool:
            return is_offered(node) and is_supported(asked, modules, node)

        # ExecuTorch's own kernels need the operators split that a delegate takes whole, such as linear.
        def whole_if_offered(asked: Partitioner, exported: ExportedProgram) -> tuple[object, object]:
            ops, accepts = keeps_whole(asked, exported)
            return ops, lambda node: is_offered(node) and (accepts is None or accepts(node))

        with (
            mock.patch.object(support, "is_node_supported", supported_if_offered),
            mock.patch.object(partitioner, "ops_to_not_decompose", whole_if_offered),
        ):
            edge = self.to_edge(program, verify=verify)
        return edge.to_executorch()

    def workarounds(self, ops: Sequence[str]) -> Sequence[tuple[str, str]]:
        return [*blocklist_workarounds(self, self._blocked, ops), *super().workarounds(ops)]

    @property
    def _blocked(self) -> list[str]:
        return name_list(self.blocklist)

    @property
    def _blocks_everything(self) -> bool:
        return EVERYTHING in self._blocked
