"""Backends from elsewhere: another interpreter, another package, a lone .pte, a recording."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends.spec import labels, parse_spec
from workbench.report.issue import issue
from workbench.results.bundled import bundled
from workbench.results.investigation import select
from workbench.results.records import Engine

DOCS = Path(__file__).parents[2] / "docs" / "reference"


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """An environment with torch and what torch imports, and neither the workbench nor NumPy."""
    folder = tmp_path_factory.mktemp("vendor")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for pattern in ("torch", "torchgen", "torch-*", "typing_extensions.py", "sympy", "mpmath", "nvidia"):
        for source in Path(sysconfig.get_path("purelib")).glob(pattern):
            (packages / source.name).symlink_to(source)
    assert subprocess.run([folder / "bin/python", "-I", "-c", "import workbench"], capture_output=True).returncode
    return folder / "bin/python"


def test_another_interpreter_runs_the_users_file_with_our_weights(investigate, bare_python, tmp_path):
    (tmp_path / "case.py").write_text(
        "import os, torch\n"
        "def build():\n"
        "    torch.manual_seed(os.getpid())\n"
        "    return torch.nn.Linear(8, 4), (torch.randn(3, 8),)\n"
    )
    inv = investigate(f"{tmp_path}/case.py:build", backend=f"cpu,python={bare_python}", runs=1)
    assert inv.verdict == "healthy"
    assert "run again there" in select(inv, Engine)[0].facts["model in that environment"]


def test_another_interpreter_gets_a_notebooks_model_as_operators(investigate, bare_python, planted_device, mlp):
    device = planted_device(dict(effect="roll", op="gelu", when="call.number % 3 == 1"))
    inv = investigate(*mlp, device, python=bare_python, runs=2, probes=["locate"])
    assert (inv.culprit.op, inv.culprit.module) == ("aten.gelu.default", "blocks.1.act")


class Steps(nn.Module):
    def forward(self, position):
        return position.add_(1).sin()


@pytest.mark.parametrize(("backend", "verdict"), [("inductor,compiler=aot_eager", "inconclusive"), ("cpu", "healthy")])
def test_a_compiler_is_not_cleared_of_writes_to_inputs_that_it_never_saw(investigate, tmp_path, backend, verdict):
    other = tmp_path / "python"
    other.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    other.chmod(0o755)

    inv = investigate(Steps(), (torch.zeros(3),), backend, python=other, runs=1, probes=())

    assert (inv.verdict, "FILE.py:FUNC" in inv.reason) == (verdict, verdict == "inconclusive")


def test_the_backend_in_the_docs_plugs_in_through_its_entry_point(investigate, tmp_path, monkeypatch, mlp):
    (code,) = re.findall(r"```python\n(# torchscript_backend\.py.*?)```", (DOCS / "backends.md").read_text(), re.S)
    assert len(code.splitlines()) < 40
    (tmp_path / "torchscript_backend.py").write_text(code)
    (info := tmp_path / "torchscript_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torchscript-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[workbench.backends]\ntorchscript = torchscript_backend:TorchScript\n")
    monkeypatch.syspath_prepend(tmp_path)

    inv = investigate(*mlp, "torchscript,freeze=true", runs=2)
    assert (inv.verdict, select(inv, Engine)[0].engine.split()[0]) == ("healthy", "TorchScript")


ACME_ENGINE = """
import torch
from torch.fx.experimental.proxy_tensor import make_fx

def compile(model, inputs, fast_math):
    graph = make_fx(model)(*inputs)
    for node in graph.graph.nodes:
        if fast_math and node.target is torch.ops.aten.gelu.default:
            node.target = torch.ops.aten.relu.default
    graph.recompile()
    return graph
"""
ACME_BACKEND = """
import os
from workbench.backends.protocol import EngineInfo, IssueForm

class Acme:
    engine_info = EngineInfo(
        IssueForm("acme/engine", "wrong.yml", {"What happened": ("conclusion", "reproduce"), "Setup": ("versions",)}),
        packages=("acme-engine",),
        variables=("ACME_*",),
        no_telemetry={"ACME_PHONE_HOME": "no"},
    )

    def __init__(self, fast_math=False):
        self.fast_math = fast_math

    def describe(self):
        return {"engine": "Acme", "device": "CPU", "phones home": os.environ["ACME_PHONE_HOME"]}

    def load(self, model, inputs):
        import acme_engine

        return acme_engine.compile(model, inputs, self.fast_math)
"""


def test_a_backend_from_outside_gets_a_culprit_a_reproducer_and_its_own_issue(investigate, tmp_path, monkeypatch, mlp):
    site = tmp_path / "site"
    for name, version, source in (("acme_engine", "7.1", ACME_ENGINE), ("acme_backend", "0.2", ACME_BACKEND)):
        (info := site / f"{name}-{version}.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (site / f"{name}.py").write_text(source)
    (info / "entry_points.txt").write_text("[workbench.backends]\nacme = acme_backend:Acme\n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    monkeypatch.setenv("ACME_LEVEL", "3")

    assert investigate(*mlp, "acme", runs=1).verdict == "healthy"
    inv = investigate(*mlp, "acme,fast_math=true", runs=2, probes=["locate", "reduce", "origin"])

    assert (inv.verdict, inv.culprit.op, inv.culprit.proven) == ("faulty", "aten.gelu.default", True)
    script = (inv.folder / "repro.py").read_text()
    assert "return acme_engine.compile(model, inputs, True)" in script
    assert not re.search("workbench|acme_backend", script)
    assert len(script.splitlines()) <= 70
    assert subprocess.run([sys.executable, inv.folder / "repro.py"], capture_output=True).returncode == 1

    report = issue(wb.load(inv.folder))
    assert report.link.startswith("https://github.com/acme/engine/issues/new?template=wrong.yml&")
    assert list(report.fields) == ["What happened", "Setup"]
    for fact in ("acme-engine `7.1`", "acme-backend `0.2`", "ACME_LEVEL `3`", "phones home `no`"):
        assert fact in report.fields["Setup"]


def test_a_lone_pte_with_a_delegate_is_never_healthy_but_can_be_with_a_reference(investigate, tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    x = torch.randn(2, 3)
    lowered = to_edge_transform_and_lower(torch.export.export(nn.Sigmoid(), (x,)), partitioner=[XnnpackPartitioner()])
    (tmp_path / "m.pte").write_bytes(lowered.to_executorch().buffer)
    np.save(tmp_path / "x.npy", x.numpy())
    arguments = (tmp_path / "m.pte", [tmp_path / "x.npy"])

    assert investigate(*arguments, "executorch", runs=2).verdict == "inconclusive"
    assert investigate(*arguments, "executorch", reference="executorch,threads=1", runs=2).verdict == "healthy"
    with pytest.raises(wb.InputError, match="Use an executorch backend"):
        investigate(*arguments, "cpu")


def test_executorch_vulkan_never_falls_back_to_the_cpu(investigate, mlp):
    with pytest.raises(wb.UnavailableError, match=r"no Vulkan runtime.*runner=PATH"):
        investigate(*mlp, "executorch-vulkan")


@pytest.mark.parametrize(
    ("dead", "with_model", "verdict"),
    [((), True, "healthy"), ((2, 10), True, "faulty"), ((), False, "inconclusive"), ((2, 10), False, "faulty")],
)
def test_dumps_get_the_same_verdicts_and_are_never_healthy_without_a_reference(
    investigate, tmp_path, mlp, dead, with_model, verdict
):
    output = mlp[0](*mlp[1]).detach().numpy()
    (tmp_path / "dumps").mkdir()
    for run in range(12):
        np.save(tmp_path / "dumps" / f"run{run}.npy", output * (run not in dead))
    inv = investigate(*mlp[: 2 * with_model], backend=f"recorded,path={tmp_path / 'dumps'}")

    assert inv.verdict == verdict
    assert tuple(inv.runs.query("status == 'all-zero'").run) == dead
    assert {finding.kind for finding in inv.findings} == ({"all-zero", "unstable"} if dead else set())


def test_log_lines_name_the_dead_runs(investigate, tmp_path):
    lines = [f"decoder: min={-1.0 * live} max={0.9 * live} mean={0.1 * live} std={0.5 * live}" for live in (1, 0, 1, 1)]
    (tmp_path / "app.log").write_text("\n".join(lines))
    inv = investigate(backend=f"recorded,path={tmp_path / 'app.log'}")
    assert (inv.verdict, inv.runs.status.tolist()) == ("faulty", ["unjudged", "all-zero", "unjudged", "unjudged"])


@pytest.mark.parametrize(("name", "verdict"), [("before", "faulty"), ("after", "healthy")])
@pytest.mark.parametrize(
    ("bug", "settings"),
    [
        ("scratch-buffer", {"dtype": "float16"}),
        ("scale-dtype", {"M": 1, "K": 1536, "N": 2048, "dtype": "float16", "scale_dtype": "bfloat16"}),
    ],
)
def test_recordings_of_executorch_vulkan_before_and_after_its_fixes(investigate, bug, settings, name, verdict):
    path = bundled("data", "recordings", bug, name)
    assert investigate("linear-8da4w", backend=f"recorded,path={path}", settings=settings, probes=()).verdict == verdict


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("onnxruntime,optimization=none", {"optimization": "none"}),
        ("vulkan,optimization=None", {"optimization": "none"}),
        ("onnxruntime,arena=none", {"arena": False}),
        ("inductor,mode=none,tf32=none,dtype=none", {}),
        ("executorch-xnnpack,blocklist=none", {}),
    ],
)
def test_none_turns_an_option_off_where_it_can_and_else_leaves_the_default(text, options):
    assert parse_spec(text).options == parse_spec(str(parse_spec(text))).options == options


def test_optimization_none_reaches_the_session():
    kind, options = parse_spec("onnxruntime,optimization=none").backend()
    assert kind(**options).make_options().graph_optimization_level.name == "ORT_DISABLE_ALL"


def test_specs():
    spec = parse_spec("flagos:0, plugin=torch_fl,dtype=bf16,env.A=1,2", {"env": {"B": 3}, "timeout": 5})
    assert str(spec) == "flagos:0,plugin=torch_fl,dtype=bfloat16,timeout=5,env.A=1,2,env.B=3"
    assert labels([spec, parse_spec("cpu"), parse_spec("cpu,env.A=1")]) == [
        "flagos:0,dtype=bfloat16",
        "cpu",
        "cpu,env.A=1",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("vulcan", "Did you mean vulkan"),
        ("cpu,dytpe=float16", "no option 'dytpe'"),
        ("cpu,dtype=half16", "dtype='half16' is not a dtype"),
        ("cpu,bfloat16", "such as cpu,dtype=bfloat16"),
        ("cpu,python=/nowhere", "is not a program"),
        ("executorch,via=adb", "needs runner=PATH"),
        ("cuda,tf32=off", "neither true nor false"),
        ("onnxruntime,arena=no", "neither true nor false"),
        ("onnxruntime,optimisation=none", "no option 'optimisation'"),
    ],
)
def test_a_wrong_spec_names_its_fix(text, words):
    with pytest.raises(wb.InputError, match=words):
        parse_spec(text)
