import json
import os
import subprocess
import sys
from importlib import metadata

import torch

from workbench.environment import collect


def install_plugin(folder):
    """A vendor plugin that torch would load on import, and that leaves a mark if anything does."""
    (folder / "acme_npu.py").write_text(f"open({str(folder / 'imported')!r}, 'w')\ndef load(): pass\n")
    info = folder / "acme_npu-3.1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-npu\nVersion: 3.1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\nacme = acme_npu:load\n")


def test_reports_torch_and_a_vendor_plugin_without_importing_either(tmp_path):
    install_plugin(tmp_path)
    program = (
        "import json, sys; from workbench.environment.collect import collect; found = collect(); "
        "print(json.dumps([found.collect_env, found.sections, 'torch' in sys.modules]))"
    )
    variables = {"PYTHONPATH": str(tmp_path), "OMP_DYNAMIC": "1", "VK_DRIVER_FILES": str(tmp_path / "none.json")}

    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)

    text, sections, imported_torch = json.loads(output)
    assert f"PyTorch version: {torch.__version__}" in text
    assert "Vulnerability" not in text
    assert sections["Packages"]["acme-npu"] == "3.1"
    assert sections["Variables"]["OMP_DYNAMIC"] == "1"
    assert sections["Precision flags"]["float32_matmul_precision"] == "highest"
    assert sections["Vulkan"]["Devices"].startswith("none: the Vulkan loader")
    assert not imported_torch
    assert not (tmp_path / "imported").exists()


def test_a_broken_interpreter_costs_only_its_own_part(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    monkeypatch.setattr(collect, "_ask_torch", collect._ask_torch.__wrapped__)

    found = collect.collect()

    assert found.collect_env.startswith("torch.utils.collect_env failed: [Errno 2]")
    assert found.sections["Packages"]["torch"] == metadata.version("torch")


def test_precision_flags_follow_the_process(monkeypatch):
    assert collect.precision_flags()["cudnn.benchmark"] == "False"
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert collect.precision_flags()["cudnn.benchmark"] == "True"


def test_only_relevant_variables_are_listed_and_never_a_secret(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "TORCH_HUB_TOKEN": "abc", "EDITOR": "vi"})
    assert collect.relevant_variables() == {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "TORCH_HUB_TOKEN": "<redacted>"}
