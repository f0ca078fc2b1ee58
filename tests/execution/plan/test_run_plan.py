"""What is decided before anything runs on the backend."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from workbench.backends.spec import parse_spec
from workbench.cases.case import Case
from workbench.execution.clock import Clock
from workbench.execution.planning.planner import Planner
from workbench.execution.reference.sources import Parts
from workbench.results.control import Control
from workbench.results.errors import UnavailableError
from workbench.results.store import Store


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        return self.total.add_(x).clone()


@pytest.fixture
def plan_of(tmp_path):
    planners = []  # A plan's weights last as long as its planner.

    def plan(case, backend="cpu", reference=None):
        planners.append(Planner(case, Clock(Control()), reference and parse_spec(reference), None))
        return planners[-1].plan(parse_spec(backend), "backend", Store.create(tmp_path / "out"))

    return plan


def test_dynamic_sizes_are_taken_in_several_orders_and_nothing_can_be_changed(plan_of):
    sizes = ({0: torch.export.Dim("n", min=2, max=8)},)
    plan = plan_of(Case(nn.ReLU(), (torch.randn(4),), dynamic_shapes=sizes))

    lengths = [[len(call.job.inputs[0]) for call in plan.in_order(process)] for process in range(3)]
    assert lengths == [[4, 8, 2, 5, 7], [2, 4, 5, 7, 8], [8, 7, 5, 4, 2]]
    assert [call.remark for call in plan.calls[:2]] == ["", "Sample 1 is one that we made, at n=8."]
    assert (plan.reference.kind, plan.parts_of(plan.calls[0])) == ("float64", Parts.OPERATORS)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.narrow = torch.float16
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.calls[0].floors = None


def test_a_model_with_state_and_a_twin_runs_as_one_sequence_and_is_tapped_at_its_modules(plan_of):
    plan = plan_of(Case(Sums(), [(torch.ones(2),)] * 2, against=Sums()))

    assert plan.order.needs_fresh_processes
    assert [call.state.inherited for call in plan.calls] == [(), ("total",)]
    assert (plan.calls[1].remark, plan.parts_of(plan.calls[1])) == ("That begins at step 1.", Parts.MODULES)


def test_a_borrowed_reference_traces_nothing(plan_of):
    plan = plan_of(Case(nn.ReLU(), (torch.randn(4),)), "cpu,dtype=bfloat16", reference="cpu")

    assert (plan.reference.kind, plan.reference.graph_of(plan.calls[0])) == ("backend", None)
    assert plan.calls[0].floors[0].dtype == torch.bfloat16


def test_a_recording_alone_has_no_reference_model_or_parts(plan_of, tmp_path):
    (folder := tmp_path / "dumps").mkdir()
    np.save(folder / "run_0.npy", np.ones(4, dtype=np.float32))
    plan = plan_of(None, f"recorded,path={folder}")

    assert (plan.reference.kind, plan.parts_of(plan.calls[0])) == (None, Parts.NONE)
    with pytest.raises(UnavailableError, match="needs the model itself"):
        plan.model.inputs(0)
