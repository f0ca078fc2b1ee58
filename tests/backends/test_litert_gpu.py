"""LiteRT's GPU accelerator, on the software driver. The bugs are real, and those of LiteRT 2.4.1."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.formats.planted import save_tflite
from workbench.report.issue import issue
from workbench.results.investigation import select
from workbench.results.records import Engine

GPU = "litert,device=software"


def test_litert_2_4_pads_three_axes_wrongly(investigate, tmp_path):
    """The accelerator also leaves the ADD's result unwritten if it is tapped with no copy, which must blame nobody."""
    tensors = {**dict.fromkeys("xabc", (4, 8, 1)), **dict.fromkeys("py", (4, 16, 1))}
    operators = [
        ("TANH", "x", "a"),
        ("ADD", "a x", "b", schema.AddOptionsT()),
        ("ABS", "b", "c"),
        ("PAD", "c sides", "p"),
        ("ZEROS_LIKE", "p", "z"),
        ("ADD", "p z", "y", schema.AddOptionsT()),
    ]
    sides = np.array([[0, 0], [0, 8], [0, 0]], np.int32)
    path = save_tflite(tmp_path / "m.tflite", {"x": (), "z": (4, 16, 1), **tensors}, operators, {"sides": sides})

    inv = investigate(path, backend=GPU, runs=1, probes=["origin"])

    assert [(culprit.op, culprit.proven) for culprit in inv.findings[0].culprits] == [("PAD", True)]
    assert issue(inv).link.startswith("https://github.com/google-ai-edge/LiteRT/issues/new?title=")
    engine = select(inv, Engine)[-1]
    assert "llvmpipe" in engine.device
    assert "ZEROS_LIKE" in engine.placement


def test_a_narrow_accumulator_is_tested_and_is_no_fault(investigate, tmp_path):
    weight = np.random.default_rng(0).normal(size=(32, 32768)).astype(np.float32)
    operators = [("ABS", "x", "a"), ("FULLY_CONNECTED", "a weight", "y", schema.FullyConnectedOptionsT())]
    path = save_tflite(
        tmp_path / "m.tflite", {"x": (4, 32768), "a": (4, 32768), "y": (4, 32)}, operators, {"weight": weight}
    )

    inv = investigate(path, backend=GPU, runs=1)

    assert inv.verdict == "healthy"
    assert any("accumulates in its narrow dtype" in finding.summary for finding in inv.findings)
