"""A sweep is resumed only while all that its answers depend on is the same."""

import json

import pytest
import torch

import workbench as wb
from workbench.sweeps.request import SweepRequest
from workbench.sweeps.resuming import request_hashes
from workbench.ui.form import _varied

NOTEBOOK = """
import torch

GAIN, CALLS = 2, []

class Net(torch.nn.Module):
    def forward(self, x):
        return x * GAIN

def build(M=1):
    CALLS.append(M)
    return Net(), (torch.randn(M),)
"""
FILES = {
    "case.py": "from resumed_package.net import f\ndef build(M=1): return f('weights.pt')",
    "resumed_package/__init__.py": "",
    "resumed_package/net.py": "def f(path):\n    from . import lazy",
    "resumed_package/lazy.py": "",
    "weights.pt": "",
    "a,b.pte": "",
    "reference.py": "",
}


def notebook(text):
    exec(text, scope := {"__name__": "__main__"})
    return scope["build"]


def hashes(source, backend="cpu", **options):
    return request_hashes(SweepRequest(source, backend, {"M": [1]}, **options))


def test_what_a_notebooks_function_uses_counts_and_the_rest_of_the_notebook_does_not():
    before = hashes(notebook(NOTEBOOK))

    assert hashes(notebook(f"\nother = 1\n{NOTEBOOK}")) == before
    assert hashes(notebook(NOTEBOOK.replace("x * GAIN", "x + GAIN"))) != before
    assert hashes(notebook(NOTEBOOK.replace("2, []", "3, []"))) != before
    with torch.autocast("cpu"):
        assert hashes(notebook(NOTEBOOK)) != before


def test_each_file_that_is_imported_or_named_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resumed_package").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def now():
        return json.dumps(hashes("case.py:build", "executorch,file=a,b.pte", reference="cpu,plugin=reference.py"))

    seen = [now()]
    assert now() in seen
    for name, text in FILES.items():
        (tmp_path / name).write_text(f"{text}\n# changed")
        assert now() not in seen, name
        seen.append(now())


def test_a_changed_import_of_the_plugin_or_another_release_is_refused(tmp_path):
    (tmp_path / "plugin.py").write_text("def later():\n    import kernels")
    (tmp_path / "kernels.py").write_text("")
    build, log = notebook(NOTEBOOK), tmp_path / "out" / "sweep.jsonl"

    def sweep():
        plugin = str(tmp_path / "plugin.py")
        return wb.sweep(build, plugin=plugin, params={"M": [1]}, runs=1, out=log.parent, progress=False)

    assert sweep().verdict == sweep().verdict == "healthy"
    assert build.__globals__["CALLS"] == [1]
    log.write_text(log.read_text().replace(torch.__version__, "2.9.0"))
    with pytest.raises(wb.InputError, match=r"was 2\.9\.0, and is .* now"):
        sweep()
    (tmp_path / "kernels.py").write_text("fixed = True")
    with pytest.raises(wb.InputError, match="the plugin, or something that it imports, has changed"):
        sweep()


def test_the_panel_refuses_a_parameter_that_is_given_twice():
    with pytest.raises(wb.InputError, match="H is given twice"):
        _varied(["H=3", "H = 4,6"])
