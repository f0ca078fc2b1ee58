import pytest
import torch

from workbench.cases.script import call_factory
from workbench.cases.torch_settings import TorchSettings


@pytest.mark.parametrize(
    "line",
    [
        "torch.set_default_dtype(torch.bfloat16)",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False",
        "torch.backends.cuda.enable_flash_sdp(False)",
        "torch.set_deterministic_debug_mode('error')",
    ],
)
def test_a_setting_is_read_printed_applied_and_put_back(line):
    with TorchSettings().applied():
        exec(line)
        settings = TorchSettings.current()

    assert str(settings) == line
    assert TorchSettings.current() == TorchSettings()
    with settings.applied():
        assert TorchSettings.current() == settings
    assert TorchSettings.current() == TorchSettings()


def test_what_a_function_sets_belongs_to_its_case_alone():
    def build():
        torch.set_default_dtype(torch.float16)
        return torch.nn.Linear(2, 2), (torch.ones(2),)

    with torch.autocast("cpu"):
        case = call_factory(build, {}, "build")

    assert case.torch_settings.changed == (("default_dtype", "float16"), ("autocast.cpu", "bfloat16"))
    assert torch.get_default_dtype() == torch.float32
