from types import SimpleNamespace

import pytest

from workbench.backends.spec import parse_spec
from workbench.execution.runs.engine_notes import EngineNotes


@pytest.mark.parametrize(
    ("on_engine", "fell_back", "doubt"),
    [
        ({"Conv": 3}, {"Shape": 1}, ""),
        ({"Conv": 3}, {"MatMul": 1}, ""),
        ({"QnnBackend": 2}, {"aten::mm.out": 1}, ""),
        ({}, {"Relu": 1}, "The whole stage decoder fell back"),
        ({"Add": 9}, {"Conv": 3}, "All the products of the stage decoder fell back"),
        ({"MatMul": 2}, {"MatMulInteger": 6}, "All the integer products of the stage decoder fell back"),
    ],
)
def test_a_stage_is_cleared_only_if_its_own_work_ran_on_the_engine(on_engine, fell_back, doubt):
    notes = EngineNotes(
        SimpleNamespace(stages=["encoder", "decoder"], target=SimpleNamespace(spec=parse_spec("vulkan")))
    )
    notes.placements = {"encoder": ({"Conv": 5}, {}), "decoder": (on_engine, fell_back)}

    assert notes.ran_elsewhere("encoder") == ""
    assert notes.ran_elsewhere("decoder").partition(" to the CPU")[0] == doubt
