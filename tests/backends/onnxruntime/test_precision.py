"""Each provider is held to the precision that it documents, and its switch leads to options that keep fp32."""

import pytest

from workbench.backends.onnxruntime.runtime import OnnxRuntime


@pytest.mark.parametrize(
    ("provider", "options", "computes_in", "switch"),
    [
        ("CPU", {}, None, None),
        ("cuda", {}, None, "turning TF32 off"),
        ("CUDA", {"use_tf32": "0"}, None, None),
        ("TensorRT", {}, None, "turning TF32 off"),
        ("TensorRT", {"trt_fp16_enable": "True"}, "float16", "turning trt_fp16_enable and TF32 off"),
        ("TensorRT", {"trt_fp16_enable": 0, "trt_bf16_enable": 1}, "bfloat16", "turning trt_bf16_enable and TF32 off"),
        ("OpenVINO", {"device_type": "CPU"}, None, None),
        ("OpenVINO", {"device_type": "GPU.1"}, "float16", "setting precision to FP32"),
        ("OpenVINO", {"device_type": "GPU", "precision": "ACCURACY"}, None, None),
        ("OpenVINO", {"device_type": "NPU"}, "float16", None),
        ("CoreML", {}, "float16", "setting ModelFormat to MLProgram"),
        ("CoreML", {"MLComputeUnits": "CPUOnly"}, None, None),
        ("QNN", {}, "float16", "turning enable_htp_fp16_precision off"),
        ("QNN", {"backend_path": "QnnGpu.dll"}, None, None),
    ],
)
def test_documented_precision(provider, options, computes_in, switch):
    backend = OnnxRuntime(provider, options)
    switches = [each for each in backend.switches({}) if each.about == "precision"]

    assert backend.engine_info.computes_in == computes_in
    assert [each.title for each in switches] == ([switch] if switch else [])
    for each in switches:
        strict = OnnxRuntime(**{**vars(backend), **each.options})
        assert strict.engine_info.computes_in is None
        assert options.keys() <= (strict.provider_options or {}).keys()
