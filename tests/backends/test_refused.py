"""An error from a call is the finding "refused", unless it says that something is lacking."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import workbench as wb
from workbench.backends.spec import parse_spec
from workbench.execution.sessions.session import Session
from workbench.results.investigation import select
from workbench.results.records import Reproducer, Workaround

IN_PYTHON = "RuntimeError: method->execute() failed with error"
IN_ORT = "Fail: [ONNXRuntimeError] : 1 : FAIL : Non-zero status code returned while running Conv node. Status Message:"


@pytest.mark.parametrize(
    ("spec", "error", "worked_before", "finding"),
    [
        ("executorch", f"{IN_PYTHON} 0x12", False, "refused"),
        ("executorch", "Execution of method forward failed with status 0x1 | CALL_DELEGATE", False, "refused"),
        ("executorch", f"{IN_PYTHON} 0x10", False, None),
        ("executorch", f"{IN_PYTHON} 0x21", False, None),
        ("executorch", f"{IN_PYTHON} 0x12 | Unhandled dtype Half for gelu.out", False, None),
        ("executorch", "ValueError: zip() argument 2 is shorter", False, None),
        ("onnxruntime", f"{IN_ORT} Invalid input shape", False, "refused"),
        ("onnxruntime", f"{IN_ORT} Failed to allocate memory", True, None),
        ("vulkan", f"{IN_ORT} Program Conv requires f16 but the device does not support it", False, None),
        ("onnxruntime", "InvalidArgument: Unexpected input data type", False, None),
        ("cuda", "RuntimeError: Expected all tensors to be on the same device", False, None),
        ("cuda", "NotImplementedError: Could not run 'aten::gelu'", False, None),
        ("cuda", "RuntimeError: CUDNN_STATUS_EXECUTION_FAILED", True, "refused"),
        ("cuda", "RuntimeError: CUDA error: an illegal memory access was encountered", False, "crash"),
        ("inductor", "CppCompileError: C++ compile error", False, None),
    ],
)
def test_which_errors_are_findings(spec, error, worked_before, finding):
    session = Session(SimpleNamespace(spec=parse_spec(spec)), None)
    if finding:
        assert session._failure(error, worked_before=worked_before) == finding
    else:
        with pytest.raises(wb.UnavailableError, match="cannot run the model"):
            session._failure(error, worked_before=worked_before)


class Doubles(nn.Module):
    def forward(self, image):
        return torch.cat([image, image.relu()], 1)


def test_executorch_1_6_refuses_to_join_channels_last_tensors(investigate):
    image = torch.randn(1, 2, 4, 3).contiguous(memory_format=torch.channels_last)
    inv = investigate(Doubles(), (image,), "executorch", runs=2, probes=["locate", "reduce"])

    assert (inv.verdict, [finding.kind for finding in inv.findings]) == ("faulty", ["refused"])
    assert "in operator aten::cat.out: 0x12" in inv.findings[0].summary
    assert (inv.culprit.op, select(inv, Reproducer)[0].operators) == ("aten.cat.default", 1)


def test_xnnpack_1_6_refuses_an_image_whose_strides_alone_make_it_channels_last(investigate):
    image = torch.randn(1, 1, 3, 4).to(memory_format=torch.channels_last)
    inv = investigate(nn.Conv2d(1, 2, 1), (image,), "executorch-xnnpack", runs=1, probes=["reduce", "workaround"])

    assert [finding.kind for finding in inv.findings] == ["refused"]
    assert ".to(memory_format=torch.channels_last)" in select(inv, Reproducer)[0].code
    assert select(inv, Workaround)[0].title == "Make the inputs contiguous"


def test_onnxruntime_1_32_refuses_a_source_larger_than_its_index_and_the_reduced_case_stays_valid(investigate):
    class Scatter(nn.Module):
        def forward(self, x, index, source):
            return x.scatter(0, index, source)

    inputs = (torch.randn(4, 5), torch.tensor([[3, 2, 3]]), torch.randn(2, 5))
    inv = investigate(Scatter(), inputs, "onnxruntime", runs=1, probes=["reduce"])

    assert "while running ScatterElements node" in inv.findings[0].summary
    assert (inv.findings[0].kind, select(inv, Reproducer)[0].operators) == ("refused", 1)
