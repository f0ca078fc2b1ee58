"""What a verdict leaves out is said wherever "healthy" is."""

import json

import workbench as wb
from workbench.cli.summary import summary

BACKEND = """
from workbench.backends.protocol import EngineInfo

class Program:
    def __init__(self, model):
        self.model = model
    def __call__(self, *inputs):
        return self.model(*inputs)
    def not_checked(self):
        return ["Only one size ran."]

class Modest:
    engine_info = EngineInfo(not_checked=("Inputs are copied first.",))
    def describe(self):
        return {"engine": "modest", "device": "CPU"}
    def load(self, model, inputs):
        return Program(model)
"""


def test_sentences_of_a_backend_and_of_its_program_reach_every_view(investigate, tmp_path, monkeypatch, mlp):
    (tmp_path / "modest_backend.py").write_text(BACKEND)
    (info := tmp_path / "modest_backend-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: modest-backend\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[workbench.backends]\nmodest = modest_backend:Modest\n")
    monkeypatch.syspath_prepend(tmp_path)

    inv = wb.load(investigate(*mlp, "modest", runs=2).folder)

    assert inv.verdict == "healthy"
    report = json.loads((inv.folder / "report.json").read_text())
    assert report["not_checked"] == ["Only one size ran.", "Inputs are copied first."]
    files = [(inv.folder / name).read_text() for name in ("issue.md", "report.html")]
    for text in (inv.reason, summary(inv), inv._repr_html_(), *files):
        assert "Not checked: Only one size ran. Inputs are copied first." in " ".join(text.split())
