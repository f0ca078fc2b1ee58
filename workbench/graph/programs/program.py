"""A model as lines of Python, which keep what a `Graph` leaves out: control flow, aliasing and sizes that vary."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Literal, cast

import torch

from workbench.graph.ir import Site, Tensors
from workbench.graph.programs.source import python_tuple

# The modules that a program's lines may name, and how a script gets each of them.
IMPORTS = {"F": "import torch.nn.functional as F", "math": "import math", "operator": "import operator"}


@dataclass(frozen=True)
class Statement:
    name: str  # of the value that it gives
    code: str  # with "$name" for each value, its own too
    uses: tuple[str, ...]
    site: Site | None = None  # None for glue, which calls no operator: a size, a literal, a branch, a tuple's item
    source: tuple[str, int] = ("", 0)  # file and line
    # How it differs from the same call in a Graph, which takes one branch, copies before writing and fixes all sizes.
    beyond_graph: Literal["", "control flow", "writes in place", "takes a size"] = ""
    composite: str = ""  # the function that it calls, if that runs several operators. `site` is then the last of them.

    def run(self, values: dict[str, object]) -> object:
        """Adds its value to `values`, and returns it."""
        with torch.no_grad():
            exec(Template(self.code).substitute({name: name for name in (self.name, *self.uses)}), values)
        return values.get(self.name)


@dataclass(frozen=True, eq=False)
class ModelProgram:
    inputs: tuple[str, ...]
    constants: Mapping[str, torch.Tensor]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    state: tuple[str, ...] = ()  # the constants that a call changes, for the next one to find

    @property
    def operations(self) -> list[Statement]:
        """The statements that call an operator."""
        return [statement for statement in self.statements if statement.site]

    def forward_lines(self, names: Mapping[str, str]) -> list[str]:
        """The body of a forward method. `names` renames inputs and constants, and those become attributes."""
        spelled = {statement.name: statement.name for statement in self.statements}
        spelled |= {name: f"self.{new}" if name in self.constants else new for name, new in names.items()}
        used = {*self.outputs, *(name for statement in self.statements for name in statement.uses)}
        lines = []
        for statement in self.statements:
            code = Template(statement.code).substitute(spelled)
            if statement.name not in used:  # It is run for what it writes.
                code = code.removeprefix(f"{spelled[statement.name]} = ")
            lines += code.splitlines()
        return [*lines, f"return {python_tuple(spelled[name] for name in self.outputs)}"]

    def start(self, inputs: Tensors) -> dict[str, object]:
        """The names that the first statement can use. The tensors are copies, since statements may write to them."""
        given = {**self.constants, **dict(zip(self.inputs, inputs, strict=True))}
        modules = {"torch": torch, "F": torch.nn.functional, "math": math, "operator": operator}
        return {**modules, **{name: tensor.clone() for name, tensor in given.items()}}

    def tensors(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        """Each tensor as it was when it was made, before any later write."""
        found = dict(zip(self.inputs, inputs, strict=True))
        values = self.start(inputs)
        for statement in self.statements:
            if isinstance(value := statement.run(values), torch.Tensor):
                found[statement.name] = value.clone()
        return found

    def after(self, inputs: Tensors) -> ModelProgram:
        """The program with the state that this call leaves."""
        if not self.state:
            return self
        values = self.start(inputs)
        for statement in self.statements:
            statement.run(values)
        left = {name: cast(torch.Tensor, values[name]) for name in self.state}
        return dataclasses.replace(self, constants={**self.constants, **left})

    def part(self, operations: Sequence[Statement], tensors: Collection[str]) -> ModelProgram:
        """These operations and the glue that they need. Those of the `tensors` that the others gave become inputs."""
        by_name = {statement.name: statement for statement in self.statements}
        kept = {operation.name for operation in operations}
        for statement in self.statements:  # An item of a tuple goes with the operation that gave the tuple.
            if not statement.site and statement.name in tensors and statement.uses and kept.issuperset(statement.uses):
                kept.add(statement.name)
        # A literal stays one, since an engine treats a constant in another way than an input.
        given = {name for name in tensors if name not in by_name or by_name[name].site or by_name[name].uses}
        for statement in reversed(self.statements):
            if statement.name in kept:
                kept.update(name for name in statement.uses if name in by_name and name not in given)
        statements = tuple(statement for statement in self.statements if statement.name in kept)

        wanted = {*self.outputs, *(name for each in self.statements if each.name not in kept for name in each.uses)}
        made = [statement.name for statement in statements if statement.name in given]
        taken = {name for statement in statements for name in statement.uses} - kept
        return dataclasses.replace(
            self,
            inputs=tuple(name for name in (*self.inputs, *by_name) if name in taken),
            constants={name: tensor for name, tensor in self.constants.items() if name in taken},
            state=tuple(name for name in self.state if name in taken),
            statements=statements,
            outputs=tuple([name for name in made if name in wanted] or made[-1:]),
        )
