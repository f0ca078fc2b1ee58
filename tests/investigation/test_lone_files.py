"""An ONNX file with nothing else given. Every fault here is planted, by a plugin or in one of our references."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import workbench as wb
from tests.formats.planted import onnx_plugin, write_onnx
from workbench.formats.graph import NotComputable
from workbench.formats.onnx.evaluator import OnnxEvaluator
from workbench.formats.onnx.format import ONNX
from workbench.formats.onnx.graph import OnnxGraph
from workbench.formats.onnx.torch_evaluator import TorchEvaluator
from workbench.formats.protocol import PlainPath
from workbench.results.investigation import select
from workbench.results.records import Engine, Origin

# It computes the whole file in fp16 behind fp32 tensors, with each node's result stored, as a GPU does.
IN_HALF = """
import numpy as np, onnx, onnxruntime
from onnx.reference import ReferenceEvaluator

class Session(onnxruntime.InferenceSession):
    def __init__(self, path, *args, **kwargs):
        super().__init__(path, *args, **kwargs)
        self.model = onnx.load(path)
        for weight in self.model.graph.initializer:
            half = onnx.numpy_helper.to_array(weight).astype("float16")
            weight.CopyFrom(onnx.numpy_helper.from_array(half, weight.name))

    def run(self, names, inputs):
        outputs = ReferenceEvaluator(self.model).run(None, {n: x.astype("float16") for n, x in inputs.items()})
        return [y.astype(next(iter(inputs.values())).dtype) for y in outputs]

onnxruntime.InferenceSession = Session
"""


def save(folder, text, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx"


def with_plugin(folder, source):
    (folder / "planted.py").write_text(source)
    return f"onnxruntime,plugin={folder / 'planted.py'}"


def spoil(monkeypatch, evaluator, op):
    compute = evaluator.compute

    def doubling(self, node, given, **options):
        return [2 * result if node.op == op else result for result in compute(self, node, given, **options)]

    monkeypatch.setattr(evaluator, "compute", doubling)


NO_EVALUATOR = "(float[4, 8] x) => (float[4, 4] y) { h = Relu(x) [act] y = com.microsoft.CDist(h, x) }"


def test_dynamic_sizes_are_tried_and_a_small_file_is_computed_exactly(investigate, tmp_path):
    inv = investigate(write_onnx(tmp_path), backend="onnxruntime,optimization=none", runs=1)

    assert inv.verdict == "healthy"
    assert "The reference is the file computed exactly." in inv.reason
    sizes = select(inv, Engine)[0].facts["further sizes"]
    assert "sample 1 at batch=3, length=33; sample 2 at batch=1, length=1;" in sizes


def test_the_plainest_path_stands_in_for_the_exact_file_but_cannot_clear_itself(investigate, tmp_path):
    path = save(tmp_path, NO_EVALUATOR)
    inv = investigate(path, backend=["onnxruntime", "onnxruntime,optimization=none,threads=1"], runs=1)

    assert list(inv.verdicts.values()) == ["healthy", "inconclusive"]
    report = (inv.folder / "report.json").read_text()
    assert "The reference is ONNX Runtime's CPU kernels with no optimizations." in report
    assert "the backend is itself the plainest way to run it" in report


def test_with_no_evaluator_one_plain_path_makes_a_suspect_and_a_second_a_culprit(investigate, tmp_path, monkeypatch):
    """So it is for a format that has no operator definitions of ours."""
    monkeypatch.setattr(OnnxGraph, "evaluators", property(lambda _: (), lambda *_: None))
    path, backend = write_onnx(tmp_path), with_plugin(tmp_path, onnx_plugin("Tanh", "Softsign"))
    inv = investigate(path, backend=backend, runs=1, probes=["locate"])
    assert (inv.verdict, inv.culprit.op, inv.culprit.module, inv.culprit.proven) == ("faulty", "Tanh", "act", False)
    assert "only a suspect" in inv.culprit.evidence

    paths = [*ONNX.plain_paths(None), PlainPath("onnxruntime,optimization=basic", "a second path")]
    monkeypatch.setattr(ONNX, "plain_paths", lambda _: paths)
    assert investigate(path, backend=backend, runs=1, probes=["locate"]).culprit.proven


def test_a_wrong_reference_is_outvoted(investigate, tmp_path, monkeypatch):
    spoil(monkeypatch, TorchEvaluator, "MatMul")
    backend = with_plugin(tmp_path, onnx_plugin("Tanh", "Softsign"))
    inv = investigate(write_onnx(tmp_path), backend=["onnxruntime", backend], runs=1, probes=["locate"])

    assert list(inv.verdicts.values()) == ["healthy", "faulty"]
    assert [culprit.op for culprit in inv.findings[0].culprits] == ["Tanh"]


def test_a_fault_that_the_plainest_path_shares_takes_two_evaluators_to_condemn(investigate, tmp_path, monkeypatch):
    """Both evaluators double the node's result, which looks just as if ONNX Runtime's kernel halved it."""
    path = save(tmp_path, "(float[4, 8] x) => (float[4, 8] y) { h = Relu(x) [act] y = Tanh(h) }")
    spoil(monkeypatch, TorchEvaluator, "Tanh")
    spoil(monkeypatch, OnnxEvaluator, "Tanh")
    inv = investigate(path, backend="onnxruntime", runs=1, probes=["origin"])
    assert (inv.verdict, inv.culprit.op, inv.culprit.proven) == ("faulty", "Tanh", True)
    assert [(each.party, each.project) for each in select(inv, Origin)] == [("engine", "microsoft/onnxruntime")]

    def refuse(self, node, given, **options):
        raise NotComputable(self.title, node, NotImplementedError())

    monkeypatch.setattr(TorchEvaluator, "compute", refuse)
    inv = investigate(path, backend="onnxruntime", runs=1)
    assert inv.verdict == "inconclusive"
    assert "One suspect is left: the Tanh node act" in inv.reason


@pytest.mark.parametrize(
    ("dtype", "gain", "verdict"), [("float16", 1000, "faulty"), ("float", 1000, "faulty"), ("float16", 10, "healthy")]
)
def test_a_file_that_leaves_the_range_of_fp16_is_its_own_fault(investigate, tmp_path, dtype, gain, verdict):
    text = "h = Mul(x, gain) [square] s = Mul(h, h) r = Sqrt(s) y = Div(r, gain)"
    weight = np.array(gain, "float32" if dtype == "float" else dtype)
    path = save(tmp_path, f"({dtype}[4, 8] x) => ({dtype}[4, 8] y) {{ {text} }}", gain=weight)
    backend = with_plugin(tmp_path, IN_HALF) + (",computes_in=float16" if dtype == "float" else "")
    inv = investigate(path, backend=backend, runs=1)

    assert inv.verdict == verdict
    if verdict == "faulty":
        assert [finding.kind for finding in inv.findings] == ["overflow"]
        assert (inv.culprit.op, inv.culprit.module) == ("Mul", "square")
        assert [origin.party for origin in select(inv, Origin)] == ["model"]


def test_inputs_are_made_again_until_the_file_takes_them(investigate, tmp_path):
    text = "(float[batch, 3, height, width] x) => (float[batch, 3, 224, 224] y) { h = Add(x, grid) y = Log(h) }"
    inv = investigate(save(tmp_path, text, grid=np.zeros((224, 224), np.float32)), backend="onnxruntime", runs=1)
    assert (inv.verdict, inv.runs.nan_count.sum()) == ("healthy", 0)
    assert "for which no valid inputs could be made" in inv.reason + " ".join(select(inv, Engine)[0].not_checked)

    with pytest.raises(wb.InputError, match=r"No inputs could be made that m\.onnx takes.*--input for each of: x"):
        investigate(save(tmp_path, text, grid=np.zeros((7, 7), np.float32)), backend="onnxruntime")


def test_a_file_runs_with_no_exporter_and_no_transformers(investigate, tmp_path):
    blocked = "import sys\nsys.modules.update(onnxscript=None, transformers=None)\n"
    # The backend would ask for the exporter's version.
    blocked += "import workbench.backends.onnxruntime.runtime as runtime\nruntime.installed = None\n"

    assert investigate(write_onnx(tmp_path), backend=with_plugin(tmp_path, blocked), runs=1).verdict == "healthy"


def test_an_engine_that_takes_no_taps_is_bisected_and_gets_only_a_suspect(investigate, tmp_path):
    refusing = """
class Refusing(Session):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        if len(self.get_outputs()) > 1:
            raise RuntimeError("One output is all that this engine takes.")

onnxruntime.InferenceSession = Refusing
"""
    (plugin := tmp_path / "planted.py").write_text(onnx_plugin("Tanh", "Sigmoid") + refusing)
    inv = investigate(write_onnx(tmp_path), backend=f"onnxruntime,plugin={plugin}", runs=1, probes=["locate"])

    assert [(culprit.op, culprit.proven) for culprit in inv.findings[0].culprits] == [("Tanh", False)]
    assert "It fails alone" in inv.culprit.evidence


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "healthy"), (1.1, "faulty")])
def test_what_an_app_dumped_is_judged_against_the_file_alone(investigate, tmp_path, factor, verdict):
    path, ids = write_onnx(tmp_path), np.array([[0, 3, 4, 1]])
    np.save(tmp_path / "ids.npy", ids)
    (dumps := tmp_path / "dumps").mkdir()
    (output,) = onnxruntime.InferenceSession(path).run(None, {"ids": ids})
    np.save(dumps / "run0.npy", output * np.float32(factor))

    inv = investigate(path, [tmp_path / "ids.npy"], f"recorded,path={dumps}")

    assert inv.verdict == verdict
    assert "ONNX Runtime's CPU kernels with no optimizations" in (inv.folder / "issue.md").read_text()
