import pytest

from workbench.backends.executorch import delegates
from workbench.formats.protocol import ModelFile
from workbench.formats.pte.format import PTE
from workbench.results.errors import InputError, UnavailableError

FACTS = {"engine": "ExecuTorch 1.6.0, CPU kernels, through runner", "device": "Pixel 8"}


def test_the_report_names_the_delegates_in_the_file_and_claims_no_device_for_an_unknown_one():
    facts = delegates.with_delegates(FACTS, "CPU kernels", None, ["AcmeBackend", "XnnpackBackend"])
    assert facts["engine"] == "ExecuTorch 1.6.0, AcmeBackend and XNNPACK, through runner"
    assert facts["device"] == "Pixel 8, or whichever device AcmeBackend takes"
    undelegated = delegates.with_delegates({**FACTS, "engine": "ExecuTorch, XNNPACK"}, "XNNPACK", "XnnpackBackend", [])
    assert undelegated == {"engine": "ExecuTorch, CPU kernels", "device": "Pixel 8"}


@pytest.mark.parametrize(
    ("own", "held", "fitting"),
    [
        (None, ("VulkanBackend",), "executorch-vulkan"),
        ("XnnpackBackend", ("AcmeBackend",), "executorch"),
        ("VulkanBackend", ("XnnpackBackend",), "executorch-xnnpack"),
    ],
)
def test_a_file_for_another_backend_names_that_one(tmp_path, own, held, fitting):
    with pytest.raises(InputError, match=rf"lowered to {held[0]}\. Run it on {fitting}\.$"):
        delegates.check_delegates(ModelFile(PTE, tmp_path / "m.pte", (), (), delegates=held), own)


def test_a_delegate_that_the_runtime_lacks_is_named():
    with pytest.raises(UnavailableError, match="needs the delegate AcmeBackend, which this executorch lacks"):
        delegates.check_registered(["XnnpackBackend", "AcmeBackend"])
