"""file= and export=, through real engines. The faults of ONNX Runtime here are planted, by a plugin."""

import re

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import workbench as wb
from workbench.results.investigation import select
from workbench.results.records import Engine, Hypothesis, Origin, Reproducer, Workaround

# It computes Tanh as Softsign. With FUSED, only where the optimizer could fuse it into the node before.
PLUGIN = """
import onnx, onnxruntime

class Session(onnxruntime.InferenceSession):
    def __init__(self, model, options, *args, **kwargs):
        model = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
        outside = {value.name for value in (*model.graph.input, *model.graph.output)}
        fuses = options.graph_optimization_level != onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        for node in model.graph.node:
            if node.op_type == "Tanh" and (not FUSED or (fuses and node.input[0] not in outside)):
                node.op_type = "Softsign"
        super().__init__(model.SerializeToString(), options, *args, **kwargs)

onnxruntime.InferenceSession = Session
"""
EXPORT = """
import io
import onnx
import torch

PRIVATE = "not for the reproducer"


def to_onnx(model, inputs):
    torch.onnx.export(model, inputs, file := io.BytesIO(), dynamo=False)
    exported = onnx.load_from_string(file.getvalue())
    for node in exported.graph.node:  # a pass with a mistake
        node.op_type = node.op_type.replace("Tanh", "Softsign")
    return exported.SerializeToString()
"""


class Pooled(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        self.dense = nn.Linear(8, 8, bias=False)
        self.dense.weight.data = torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))

    def forward(self, x, shift):
        hidden = self.dense(x).tanh() + shift
        return {"hidden": hidden, "mean": hidden.sum(0) / x.shape[0]}


def sample(rows):
    return tuple(torch.randn(shape, generator=torch.Generator().manual_seed(rows)) for shape in ((rows, 8), (8,)))


def write_onnx(path, model, rows=6, **saving):
    """With its inputs in another order, without `hidden`, and with the 6 rows of its example baked in."""
    nodes = [
        helper.make_node("Gemm", ["x", "dense.weight"], ["a"], "/dense/Gemm", transB=1),
        helper.make_node("Tanh", ["a"], ["b"], "/act/Tanh"),
        helper.make_node("Add", ["b", "shift"], ["c"]),
        helper.make_node("ReduceSum", ["c", "axes"], ["d"], keepdims=0),
        helper.make_node("Div", ["d", "rows"], ["mean"], "/Div"),
    ]
    weights = {"dense.weight": model.dense.weight.data.numpy(), "axes": np.array([0]), "rows": np.float32(6)}
    shift, x, mean = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("shift", [8]), ("x", [rows, 8]), ("mean", [8]))
    )
    graph = helper.make_graph(
        nodes, "g", [shift, x], [mean], [numpy_helper.from_array(v, n) for n, v in weights.items()]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path, **saving)
    return path


def answer(inv, probe):
    return next(each for each in select(inv, Hypothesis) if each.probe == probe)


def test_an_onnx_file_is_matched_by_name_and_a_change_in_its_external_data_is_seen(investigate, tmp_path):
    saving = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 100}
    path = write_onnx(tmp_path / "my model.onnx", Pooled(), **saving)
    inv = investigate(Pooled(), sample(6), "onnxruntime", file=path, runs=1)
    (engine,) = select(inv, Engine)
    assert inv.verdict == "healthy"
    assert engine.engine.endswith("(running my model.onnx)")
    assert "my model.onnx does not give the model's hidden." in engine.not_checked
    again = wb.probe(inv.folder, "pattern", case=(Pooled(), sample(6)), spec=f"onnxruntime,file={path}", progress=False)
    assert answer(again, "pattern").evidence == "There is no wrong output to look at."  # The backend has not changed.

    Pooled(seed=1).dense.weight.data.numpy().tofile(tmp_path / "weights.bin")
    with pytest.raises(wb.InputError, match=r"the file my model\.onnx, which has changed since"):
        wb.probe(inv, "sequence", progress=False)
    with pytest.raises(wb.InputError, match="the SPEC has no file="):
        wb.probe(inv.folder, "sequence", case=(Pooled(), sample(6)), spec="onnxruntime", progress=False)
    stale = investigate(Pooled(), sample(6), "onnxruntime", file=path, runs=1, probes=["export"])
    assert (stale.verdict, stale.culprit.module, stale.culprit.proven) == ("faulty", "dense", False)
    assert "A fresh export of the model is right" in answer(stale, "export").evidence
    assert "other values for 1 of the 1 weight that" in answer(stale, "export").evidence


def test_a_baked_in_size_is_blamed_on_the_export(investigate, tmp_path):
    path = write_onnx(tmp_path / "m.onnx", Pooled(), rows="rows")
    inv = investigate(Pooled(), [sample(6), sample(9)], f"onnxruntime,file={path}", runs=1, probes=["locate"])

    assert inv.runs.status.tolist()[:2] == ["ok", "wrong"]
    assert (inv.culprit.op, inv.culprit.engine_op) == ("aten.div.Tensor", "Div")
    assert "the Div node /Div has the size 6 as a constant" in answer(inv, "export").evidence
    assert answer(inv, "locate").answer == "ruled out"
    assert [origin.step for origin in select(inv, Origin)] == ["the export of m.onnx"]


@pytest.mark.parametrize("fused", [False, True])
def test_a_lone_onnx_file_is_located_in_directly(investigate, tmp_path, fused):
    path = write_onnx(tmp_path / "m.onnx", Pooled())
    (tmp_path / "planted.py").write_text(f"FUSED = {fused}\n{PLUGIN}")
    np.savez(tmp_path / "sample.npz", **dict(zip(("x", "shift"), (t.numpy() for t in sample(6)), strict=True)))
    inv = investigate(
        path,
        [tmp_path / "sample.npz"],
        f"onnxruntime,plugin={tmp_path / 'planted.py'}",
        reference="onnxruntime,optimization=none",
        runs=1,
        probes=["locate", "origin", "workaround"] if fused else ["reduce"],
    )

    found = [(each.op, each.module, each.proven) for each in inv.findings[0].culprits]
    assert found == [("Gemm", "dense", True)] * fused + [("Tanh", "act", True)]
    if fused:
        assert [origin.step for origin in select(inv, Origin)] == ["the plugin planted.py"]
        assert [each.title for each in select(inv, Workaround)] == ["Turn off graph optimizations"]
    else:
        assert re.search(r"make_node\(.Tanh", select(inv, Reproducer)[0].code)


def test_a_dynamic_pte_runs_below_its_bound_and_stale_weights_are_named(investigate, tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model, rows = nn.Sequential(Pooled().dense, nn.Tanh()), torch.export.Dim("rows", max=16)
    program = torch.export.export(model, sample(6)[:1], dynamic_shapes=({0: rows},))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    (path := tmp_path / "m.pte").write_bytes(lowered.buffer)

    inv = investigate(model, [sample(3)[:1], sample(16)[:1]], "executorch", file=path, runs=1)
    assert inv.verdict == "healthy"
    assert select(inv, Engine)[0].engine.endswith("XNNPACK (running m.pte)")
    with pytest.raises(wb.InputError, match=r"float32\[16, 8\] at most, but the case gives float32\[17, 8\]"):
        investigate(model, sample(17)[:1], "executorch", file=path)
    model[0] = Pooled(seed=1).dense
    stale = investigate(model, sample(3)[:1], "executorch-xnnpack", file=path, runs=1, probes=["locate"])
    assert (stale.verdict, stale.culprit, answer(stale, "locate").answer) == ("faulty", None, "not tested")
    assert "0.weight" in answer(stale, "export").evidence


def test_a_fault_of_the_users_export_is_located_through_it_and_the_reproducer_holds_it(investigate, tmp_path):
    (file := tmp_path / "mine.py").write_text(EXPORT)
    model = nn.Sequential(Pooled().dense, nn.Tanh())
    inv = investigate(model, sample(2)[:1], f"onnxruntime,export={file}:to_onnx", runs=1, probes=["reduce"])

    assert (inv.culprit.op, inv.culprit.proven) == ("aten.tanh.default", True)
    assert [origin.step for origin in select(inv, Origin)] == ["your export"]
    (reproducer,) = select(inv, Reproducer)
    assert "def to_onnx(model, inputs)" in reproducer.code
    assert "not for the reproducer" not in reproducer.code
    file.write_text(EXPORT.replace("Softsign", "Tanh"))
    with pytest.raises(wb.InputError, match=r"the export mine\.py:to_onnx, which has changed since"):
        wb.probe(inv, "origin", progress=False)


def test_an_exception_of_the_users_function_comes_with_their_own_lines(investigate, tmp_path):
    def to_onnx(model, inputs):
        return {"fast": model.dense}["slow"]

    with pytest.raises(wb.InputError, match=r"(?s)line \d+, in to_onnx\n +return \{\"fast\".*KeyError: 'slow'"):
        investigate(Pooled(), sample(6), "onnxruntime", export=to_onnx, out=tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_an_export_that_ignores_its_model_is_not_taken_for_the_parts(investigate, tmp_path):
    path = write_onnx(tmp_path / "m.onnx", Pooled(seed=1))
    inv = investigate(Pooled(), sample(6), "onnxruntime", export=lambda model, inputs: path, runs=1, probes=["pin"])

    assert (inv.verdict, answer(inv, "pin").answer) == ("faulty", "not tested")


def test_the_file_that_an_export_writes_holds_the_whole_model_after_its_parts(investigate, tmp_path):
    def to_onnx(model, inputs):
        torch.onnx.export(model, inputs, path, dynamo=False)
        exported = onnx.load(path)
        exported.graph.node[-1].op_type = exported.graph.node[-1].op_type.replace("Tanh", "Softsign")
        onnx.save(exported, path)
        return path

    path, model = tmp_path / "shipped.onnx", nn.Sequential(Pooled().dense, nn.Tanh())
    inv = investigate(model, sample(2)[:1], "onnxruntime", export=to_onnx, runs=1, probes=["locate"])

    assert inv.culprit.op == "aten.tanh.default"
    assert [node.op_type for node in onnx.load(path).graph.node] == ["MatMul", "Softsign"]
    assert len(onnx.load(path).graph.output) == 1


def test_a_shipped_file_that_the_export_overwrites_is_kept_and_judged(investigate, tmp_path):
    path = write_onnx(tmp_path / "m.onnx", Pooled(seed=1))
    good = write_onnx(tmp_path / "good.onnx", Pooled())
    (tmp_path / "ship.py").write_text(f"import shutil\ndef ship(*_): return shutil.copy('{good}', '{path}')")
    shipped = path.read_bytes()
    backends = [f"onnxruntime,export={tmp_path}/ship.py:ship", f"onnxruntime,file={path}"]

    inv = investigate(Pooled(), sample(6), backends, runs=1, probes=())

    assert list(inv.verdicts.values()) == ["healthy", "faulty"]
    assert path.read_bytes() == shipped


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cpu,file={}/m.onnx", "cpu cannot run m.onnx. Use onnxruntime"),
        ("executorch,file={}/m.onnx", "executorch cannot run m.onnx"),
        ("onnxruntime,file={}/gone.onnx", "is not a file"),
        ("onnxruntime,file={}/m.onnx", "holds a compiled program in its EPContext node"),
        ("inductor,export={}/e.py:f", "takes no export="),
        ("onnxruntime,export={}/e.py", "names no function"),
        ("executorch-xnnpack,blocklist=tanh,export={}/e.py:f", "which export= replaces"),
    ],
)
def test_a_wrong_spec_is_refused_before_anything_runs(investigate, tmp_path, spec, message):
    model = onnx.load(write_onnx(tmp_path / "m.onnx", Pooled()))
    model.graph.node[1].op_type = "EPContext"
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "e.py").touch()
    with pytest.raises(wb.InputError, match=message):
        investigate(Pooled(), sample(6), spec.format(tmp_path))
