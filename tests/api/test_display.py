import pickle
import subprocess
import sys
from pathlib import Path

from workbench.results.records import Finding

FORMAT_1 = Path(__file__).parents[1] / "results" / "format-1"


def in_fresh_process(code, given=b""):
    return subprocess.check_output([sys.executable, "-c", code], input=given).decode()


def test_a_finding_that_is_unpickled_in_a_fresh_process_shows_itself():
    finding = pickle.dumps(Finding("wrong", "cpu", "model", "Off by <b>."))
    html = in_fresh_process("import pickle, sys; print(pickle.load(sys.stdin.buffer)._repr_html_())", finding)
    assert "Off by &lt;b&gt;." in html


def test_opening_a_result_loads_neither_torch_nor_the_reports():
    code = f"import sys, workbench as wb; wb.load({str(FORMAT_1)!r}).verdict; print(*sys.modules)"
    loaded = set(in_fresh_process(code).split())
    assert "workbench.results.store" in loaded
    assert not loaded & {"torch", "matplotlib", "workbench.report"}
