"""The audit reports what the file declares, in every form."""

import json
import subprocess
import sys

import pytest
from executorch.exir._serialize import _program
from executorch.exir.schema import KernelCall

from workbench.formats.pte.audit import Signature, TensorSpec, audit, read_signature
from workbench.results.errors import InputError


def test_lists_where_each_operator_runs_in_order(ptes):
    operators = audit(ptes["split"]).operators

    assert operators.drop(columns="partition").values.tolist() == [
        ["forward", "VulkanBackend", "aten.convolution.default", "float32", "texture_3d", "channels_packed"],
        ["forward", "CPU", "aten.gelu.out", "float32", "", "contiguous"],
        ["forward", "VulkanBackend", "aten.sigmoid.default", "float32", "texture_3d", "width_packed"],
        ["tanh", "VulkanBackend", "aten.gelu.default", "float32", "buffer", "width_packed"],
    ]
    assert operators.partition.tolist() == [0, 1, 2, 0]


def test_reads_the_graph_inside_xnnpack(ptes):
    result = audit(ptes["xnnpack"])

    assert result.operators[["runs_on", "operator", "dtypes"]].values.tolist() == [
        ["XnnpackBackend", "XNNConvert", "float32, qdint8"],
        ["XnnpackBackend", "XNNFullyConnected", "qdint8, qbint4, float32"],
    ]
    assert ["bfloat16" in note for note in result.notes] == [True]


def test_cpu_operators_agree_with_the_deserializer_of_executorch(ptes):
    (plan,) = _program.deserialize_pte_binary(ptes["portable"].read_bytes()).program.execution_plan
    calls = [step.instr_args for step in plan.chains[0].instructions if isinstance(step.instr_args, KernelCall)]
    kernels = [plan.operators[call.op_index] for call in calls]

    expected = [f"{kernel.name}.{kernel.overload}".replace("::", ".") for kernel in kernels]
    assert "aten.cat.out" in expected
    assert audit(ptes["portable"]).operators.operator.tolist() == expected


@pytest.mark.parametrize(("name", "answer"), [("forced", "yes"), ("split", "no"), ("cast", "no"), ("linears", "no")])
def test_fp32_becomes_fp16_only_where_the_model_did_not_ask(ptes, name, answer):
    precision = audit(ptes[name]).precision

    assert precision.fp32_becomes_fp16 == answer
    assert "MEDIUMP" in precision.summary


@pytest.mark.parametrize(("old", "new"), [(b"VulkanBackend", b"VendorBackend"), (b"VK00", b"VK99")])
def test_a_delegate_in_an_unknown_format_is_listed_and_not_cleared(edited, old, new):
    result = audit(edited("forced", old, new))

    assert result.operators.operator.tolist() == ["(not readable)"]
    assert result.precision.fp32_becomes_fp16 == "unknown"


def test_an_override_that_the_exporter_ignored_is_noted(ptes):
    assert audit(ptes["channels_last"]).notes == (
        "forward was exported with storage_type_override=buffer, yet has tensors in texture_3d.",
    )


def test_text_gives_placement_options_and_hazards(ptes):
    text = audit(ptes["split"]).to_text()

    assert "forward(float32[1, 3, 8, 8]) -> float32[1, 4, 6, 6]" in text
    assert "2 operators in 2 calls to VulkanBackend; 1 operator left on the CPU" in text
    assert "options: texture_limits_x=1, " in text
    assert "No known hazard." in text
    assert "HAZARD forced-fp16 in forward" in audit(ptes["forced"]).to_text()


def test_dict_survives_strict_json_unchanged(ptes):
    data = audit(ptes["forced"]).to_dict()

    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert data["methods"][0]["partitions"] == [{"runs_on": "VulkanBackend", "options": {"force_fp16": "1"}}]
    assert [hazard["kind"] for hazard in data["hazards"]] == ["forced-fp16"]


def test_names_from_the_file_reach_neither_browser_nor_terminal_as_code(edited):
    result = audit(edited("forced", b"aten.sigmoid.default", b"<script>\x1b[2J</script"))

    assert "<script" not in result._repr_html_()
    assert "&lt;script&gt;" in result._repr_html_()
    assert "\x1b" not in result.to_text()


def test_signature_is_that_of_forward(ptes):
    assert read_signature(str(ptes["split"])) == Signature(
        "forward",
        inputs=(TensorSpec((1, 3, 8, 8), "float32", (0, 1, 2, 3)),),
        outputs=(TensorSpec((1, 4, 6, 6), "float32", (0, 1, 2, 3)),),
        backends=("VulkanBackend",),
    )
    assert read_signature(ptes["channels_last"]).inputs[0].dim_order == (0, 2, 3, 1)


def test_signature_of_the_only_method_marks_scalars_and_dynamic_shapes(ptes):
    signature = read_signature(ptes["portable"])

    assert (signature.method, signature.backends) == ("mix", ())
    assert signature.inputs == (
        TensorSpec((3,), "int64", (0,)),
        TensorSpec((7, 5), "float32", (0, 1), dynamic=True),
        TensorSpec((), "int", (), is_tensor=False),
    )


def test_several_methods_without_forward_must_be_chosen_from(ptes):
    with pytest.raises(InputError, match=r"has the methods .*fp32_scales.*none named forward.*method="):
        read_signature(ptes["linears"])
    assert read_signature(ptes["linears"], method="fp32_scales").inputs[0].dtype == "float16"


def test_an_audit_loads_no_torch(ptes):
    code = "import sys, workbench as wb; wb.audit_pte(sys.argv[1]).to_text(); print('torch' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", code, ptes["linears"]], text=True).strip() == "False"
