"""Vendors' plugins, through a stand-in for Torch-FL that fails where the real one does."""

import sys
import types

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends.executorch.remote.variables import as_set_here, given_variables
from workbench.backends.protocol import GIVEN_VARIABLES
from workbench.backends.pytorch.eager import Accelerator, device_name
from workbench.backends.spec import parse_spec
from workbench.execution.clock import Clock
from workbench.execution.sessions import target as target_module
from workbench.execution.sessions.target import Target
from workbench.results.control import Control
from workbench.results.investigation import select
from workbench.results.records import Reproducer
from workbench.worker.protocol.blobs import Blobs

TORCH_FL = f"""\
import os, sys
if "torch" in sys.modules and not (os.environ.get("FORKS_MAY") and "workbench.worker.serve" in sys.modules):
    raise RuntimeError("Cannot initialize CUDA without ATen_cuda library")
sys.path.insert(0, {str(wb.sample_data("simulated_device"))!r})
import planted

def no_such_kernel(output, call):
    raise RuntimeError("tanh: backend not registered")

# A build without CUDA kernels takes the variable, and fails when the operator is called.
planted.plant(no_such_kernel if "FLAGOS_OP_tanh" in os.environ else "roll", "tanh")
"""


@pytest.fixture
def torch_fl(tmp_path, monkeypatch):
    (tmp_path / "torch_fl.py").write_text(TORCH_FL)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "torch_fl.py"


def target_of(text, folder):
    return Target(parse_spec(text), Blobs(folder), Clock(Control()))


@pytest.mark.parametrize("options", ["plugin=torch_fl", "plugin={file}", f"plugin={{file}},python={sys.executable}"])
def test_a_plugin_that_must_come_before_torch_does(torch_fl, tmp_path, options):
    target = target_of(f"planted:0,{options.format(file=torch_fl)}", tmp_path)

    assert target.facts["device"] == "planted:0 (a simulated test device)"


def test_the_reproducer_imports_it_first_and_a_missing_kernel_rules_nothing_out(torch_fl, investigate, monkeypatch):
    # The workers are forked here, to spare each an import of torch. The reproducer still starts a new interpreter.
    worker = target_module.WorkerProcess
    monkeypatch.setattr(target_module, "WorkerProcess", lambda *args, fresh=False, **options: worker(*args, **options))
    monkeypatch.setenv("FORKS_MAY", "1")
    monkeypatch.setenv("PYTHONPATH", str(torch_fl.parent), prepend=":")

    inv = investigate(
        nn.Tanh(), (torch.randn(4, 8),), "planted:0,plugin=torch_fl", runs=1, probes=["reduce", "switches"]
    )

    (reproducer,) = select(inv, Reproducer)
    assert reproducer.code.index('import_module("torch_fl")') < reproducer.code.index("import torch\n")
    (switches,) = [each for each in inv.hypotheses if each.probe == "switches"]
    assert (switches.answer, "backend not registered" in switches.evidence) == ("not tested", True)


def test_the_second_device_is_made_current_so_that_synchronize_waits_for_it(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    Accelerator("cuda:1").configure()
    exec(Accelerator("cuda:2").recipe(), scope := {})
    scope["load"](nn.Tanh(), ())

    assert chosen == [1, 2]


@pytest.mark.parametrize(
    ("device", "variables"),
    [
        ("npu:0", {"PYTORCH_NO_NPU_MEMORY_CACHING", "ASCEND_LAUNCH_BLOCKING", "TASK_QUEUE_ENABLE"}),
        ("musa", {"PYTORCH_NO_MUSA_MEMORY_CACHING", "MUSA_LAUNCH_BLOCKING"}),
        ("flagos:0", {"FLAGOS_USE_CACHING_ALLOCATOR"}),
    ],
)
def test_each_vendor_is_offered_its_own_switches(device, variables):
    assert {name for switch in Accelerator(device).switches({}) for name in switch.env} == variables


def test_devices_without_get_device_name_are_named_too(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M2")
    monkeypatch.setitem(sys.modules, "torch_fl._build_config", types.SimpleNamespace(ACCELERATOR="metax"))
    assert device_name("mps") == "mps (Apple M2)"

    monkeypatch.setattr(torch, "device", lambda _: types.SimpleNamespace(type="flagos", index=0))
    assert device_name("flagos:0") == "flagos:0 (Torch-FL built for metax)"


def test_threads_go_to_a_runner_and_are_offered_as_a_switch():
    kind, options = parse_spec("executorch-xnnpack,runner=/bin/true,threads=2").backend()

    assert "--cpu_threads=2" in kind(**options).recipe()
    assert [switch.options for switch in kind(**options).switches({})] == [{"threads": 1}]


def test_a_phones_library_path_reaches_its_runner_and_not_this_machine(monkeypatch):
    wanted = {"LD_LIBRARY_PATH": "/data/local/tmp/lib", "ETVK_DEVICE_INDEX": "1"}
    here = as_set_here(wanted)
    for name, value in {**here, GIVEN_VARIABLES: " ".join(here)}.items():
        monkeypatch.setenv(name, value)

    assert "LD_LIBRARY_PATH" not in here
    assert given_variables() == {**wanted, "ADSP_LIBRARY_PATH": "/data/local/tmp/lib"}
