"""What ONNX Runtime's providers document computing in, behind fp32 tensors, and the options that restore fp32."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from workbench.backends.protocol import Switch

Options = Mapping[str, object]
# TensorRT has TF32 on, and its provider has no option for that.
_NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}
_TENSORRT_FORMATS = {"trt_bf16_enable": "bfloat16", "trt_fp16_enable": "float16"}  # the coarser one first


@dataclass(frozen=True)
class ProviderPrecision:
    """The first two are as in `EngineInfo`. TF32 needs only a switch, since the engine can be judged with that off."""

    computes_in: str | None = None
    narrowed_by: str = ""
    switch: Switch | None = None


def precision_of(provider: str, options: Options) -> ProviderPrecision:
    """`provider` is in lower case, without "ExecutionProvider"."""
    known = {"cuda": _cuda, "tensorrt": _tensorrt, "openvino": _openvino, "coreml": _coreml, "qnn": _qnn}
    return known[provider](options) if provider in known else ProviderPrecision()


def _cuda(options: Options) -> ProviderPrecision:
    if not _is_on(options.get("use_tf32", 1)):
        return ProviderPrecision()
    return ProviderPrecision(switch=_switch("turning TF32 off", "CUDA", options, {"use_tf32": 0}))


def _tensorrt(options: Options) -> ProviderPrecision:
    variable = 'os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # before the first session'
    if not (enabled := [option for option in _TENSORRT_FORMATS if _is_on(options.get(option))]):
        return ProviderPrecision(switch=Switch("precision", "turning TF32 off", env=_NO_TF32, code=variable))
    off = _switch(f"turning {' and '.join(enabled)} and TF32 off", "Tensorrt", options, dict.fromkeys(enabled, False))
    switch = Switch("precision", off.title, off.options, _NO_TF32, f"{variable}\n{off.code}")
    return ProviderPrecision(_TENSORRT_FORMATS[enabled[0]], f"the provider option {enabled[0]}", switch)


def _openvino(options: Options) -> ProviderPrecision:
    """The defaults are those of the provider's openvino_parser_utils.cc. An NPU takes no FP32."""
    device = str(options.get("device_type", "CPU")).upper()
    asked = options.get("precision")
    if "NPU" in device:
        return ProviderPrecision("float16", "the design of Intel's NPU, which has no fp32")
    if "GPU" not in device or "FP32" in device or asked in ("FP32", "ACCURACY"):
        return ProviderPrecision()
    switch = _switch("setting precision to FP32", "OpenVINO", options, {"precision": "FP32"})
    return ProviderPrecision(
        "float16", f"the provider option precision=FP16{'' if asked else ', its default on a GPU'}", switch
    )


def _coreml(options: Options) -> ProviderPrecision:
    """An ML program keeps the model's dtypes. The older format keeps them only on the CPU."""
    if options.get("ModelFormat") == "MLProgram" or options.get("MLComputeUnits") == "CPUOnly":
        return ProviderPrecision()
    switch = _switch("setting ModelFormat to MLProgram", "CoreML", options, {"ModelFormat": "MLProgram"})
    return ProviderPrecision("float16", "the provider's default ModelFormat=NeuralNetwork", switch)


def _qnn(options: Options) -> ProviderPrecision:
    if not is_on_qualcomms_npu(options):
        return ProviderPrecision()
    if _is_on(options.get("htp_bf16_enable")):
        return ProviderPrecision("bfloat16", "the provider option htp_bf16_enable")
    if not _is_on(options.get("enable_htp_fp16_precision", 1)):
        return ProviderPrecision()
    switch = _switch("turning enable_htp_fp16_precision off", "QNN", options, {"enable_htp_fp16_precision": "0"})
    return ProviderPrecision("float16", "the provider's default enable_htp_fp16_precision=1", switch)


def is_on_qualcomms_npu(options: Options) -> bool:
    """QNN calls it the HTP, and takes it unless another backend is named."""
    return "htp" in str(options.get("backend_type") or options.get("backend_path") or "htp").lower()


def _switch(title: str, provider: str, options: Options, change: Options) -> Switch:
    # The code leaves out the user's other options, which may hold paths.
    code = f'providers = [("{provider}ExecutionProvider", {dict(change)!r})]'.replace("'", '"')
    return Switch("precision", title, {"provider_options": {**options, **change}}, code=code)


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true")
