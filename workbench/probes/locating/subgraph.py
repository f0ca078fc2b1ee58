"""A few operators that fail away from their model, and how to replay them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from workbench.backends.protocol import NeedsNoBuild
from workbench.execution.plan.call import StageCall
from workbench.execution.planning.programs import calls_of_program
from workbench.graph.arithmetic.evaluate import Arithmetic
from workbench.graph.arithmetic.reference import measure_floors
from workbench.graph.ir import Graph, Tensors
from workbench.graph.programs.program import ModelProgram
from workbench.judging.operators.check import LIMIT
from workbench.judging.replay import Replay
from workbench.results.records import Conditions, Status

# A model calls an operator many times in a run, so alone it may fail far less often. But then it is also quick.
_RARER_ALONE, _ATTEMPTS_IF_INTERMITTENT = 4, 50
# A fault that comes on a fixed count of the operator's calls looks steady in a model. One process of this many attempts
# meets it, and the rate is the one for which that many are needed.
_ATTEMPTS_IF_COUNTED, _RATE_IF_COUNTED = 33, 0.15


@dataclass(frozen=True, eq=False)
class FailingSubgraph:
    graph: Graph
    inputs: Tensors
    status: Status
    earlier: tuple[Tensors, ...] = ()  # the inputs of calls that must come first
    attempts: int = 0  # that it took to show; 0 until it has
    subtle: bool = False  # It is one operator, whose fault does not stand out from its floor.
    program: ModelProgram | None = (
        None  # If it is cut from the model's own program, `graph` has only inputs and weights.
    )
    dynamic: bool = False  # That program is exported with dynamic shapes, which span those of its calls.


def replay_of(subgraph: FailingSubgraph, model: Replay) -> Replay:
    """The model's fault, sought in the subgraph. Its calls are numbered as samples, with the failing one last."""
    graph = subgraph.graph
    plan = model.plan
    stage = model.conditions.stage
    if subgraph.program:
        program = dataclasses.replace(subgraph.program, constants=graph.constants)
        own = calls_of_program(plan, program, (*subgraph.earlier, subgraph.inputs), dynamic=subgraph.dynamic)
        # Their floors are those of a whole model, and so the model's threshold goes with them.
        conditions = dataclasses.replace(model.conditions, sample=len(own) - 1, earlier=tuple(range(len(own) - 1)))
        return dataclasses.replace(model, conditions=conditions, calls=dict(enumerate(own)))
    calls = {
        number: StageCall(stage, number, model.job_for(graph, inputs), trace=lambda: graph)
        for number, inputs in enumerate((*subgraph.earlier, subgraph.inputs))
    }
    last = len(subgraph.earlier)
    if not model.dies:
        floors, _ = measure_floors(graph, subgraph.inputs, plan.narrow, lenient=True, check=plan.clock.check)
        calls[last] = dataclasses.replace(calls[last], floors=floors)
    elif model.conditions.status == "refused":
        # This raises for a case that torch refuses too, such as an index beyond a tensor that was shrunk.
        Arithmetic(graph).run(subgraph.inputs, plan.clock.check)
    may_be_counted = subgraph.attempts != 1 and model.target.can(NeedsNoBuild)
    conditions = conditions_for_subgraph(model.conditions, last, may_be_counted)
    return dataclasses.replace(model, conditions=conditions, calls=calls, subtle=subgraph.subtle)


def conditions_for_subgraph(conditions: Conditions, earlier: int, may_be_counted: bool) -> Conditions:
    """A model's conditions, as they carry over to a subgraph that has so many `earlier` calls."""
    conditions = dataclasses.replace(conditions, sample=earlier, earlier=tuple(range(earlier)), threshold=LIMIT)
    if conditions.attempts_per_process > 1:
        rate = conditions.rate / _RARER_ALONE
        return dataclasses.replace(conditions, rate=rate, attempts_per_process=_ATTEMPTS_IF_INTERMITTENT)
    if may_be_counted and conditions.in_most_processes and not earlier:
        return dataclasses.replace(conditions, rate=_RATE_IF_COUNTED, attempts_per_process=_ATTEMPTS_IF_COUNTED)
    return conditions
