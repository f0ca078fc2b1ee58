"""What the options `file=` and `export=` mean in a SPEC, and which format of file an engine runs."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from workbench.audit import TensorSpec, audit, read_signature
from workbench.backends.protocol import OpensFiles
from workbench.cases.script import split_source
from workbench.readers.model_file import ModelFile, Port
from workbench.readers.onnx_file import read_onnx
from workbench.results.errors import InputError

PTE, ONNX = ".pte", ".onnx"
NO_TENSOR = "Python "  # begins the dtype of a port that takes a plain value
_RUN_BY = {PTE: "an executorch backend", ONNX: "onnxruntime or vulkan"}
# These delegates hold a shared library, which the runtime loads.
_NATIVE_DELEGATES = ("CudaBackend", "MetalBackend")


@dataclass(frozen=True)
class ExportFunction:
    """The value of `export=` or `quantize=` when it is the function itself. A SPEC's text can only name it."""

    function: Callable[..., object]

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")


def checked_file(value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"file= got a {type(value).__name__}. Pass the path of a .pte or an .onnx file.")
    if not os.path.isfile(path := os.path.expanduser(value)):
        raise InputError(f"file={value} is not a file. Pass the path of a .pte or an .onnx file.")
    return os.path.abspath(path)


def checked_export(value: object, option: str = "export") -> str | ExportFunction:
    if isinstance(value, ExportFunction):
        return value
    if callable(value):
        try:
            inspect.signature(value).bind("model", "inputs")
        except TypeError:
            raise InputError(f"{option}={ExportFunction(value)} must take two arguments: model and inputs.") from None
        return ExportFunction(value)
    path, name = split_source(str(value))
    if path.suffix != ".py" or not name:
        raise InputError(
            f"{option}={value} names no function. Write FILE.py:FUNC, or in Python pass {option}=FUNC itself."
        )
    if not path.is_file():
        raise InputError(f"{option}={value} names {path}, which does not exist. Check the path.")
    return f"{path}:{name}"


def suffix_of(backend: object) -> str:
    """That of the files which it runs; empty if it runs none."""
    return getattr(backend, "file_suffix", PTE) if isinstance(backend, OpensFiles) else ""


def check_opens(backend: object, name: str, file: str | Path) -> None:
    """Raises unless the backend runs files such as this one. With an unknown suffix, the file's content decides."""
    suffix, own = Path(file).suffix.lower(), suffix_of(backend)
    if not own or (suffix in _RUN_BY and suffix != own):
        raise InputError(f"{name} cannot run {Path(file).name}. Use {_RUN_BY.get(suffix, _any_that_opens())}.")


def check_file_options(backend: object, name: str, options: Mapping[str, object]) -> None:
    if file := options.get("file"):
        check_opens(backend, name, str(file))
    if options.get("export"):
        if not suffix_of(backend):
            raise InputError(f"{name} runs no exported file, so it takes no export=. Use {_any_that_opens()}.")
        if ignored := changes_the_export(backend, options):
            raise InputError(
                f"{ignored[0]}= changes the workbench's own export, which export= replaces. Set it in your function. "
                "If the file then computes in half precision, say so with computes_in=float16."
            )


def changes_the_export(backend: object, options: Mapping[str, object]) -> list[str]:
    """Those of these options that act on the workbench's own export."""
    return [key for key in options if key in getattr(backend, "build_settings", ())]


def read_model_file(path: Path, suffix: str) -> ModelFile:
    if suffix == ONNX:
        return read_onnx(path)
    signature = read_signature(path)
    native = next((f"its {name} delegate" for name in signature.backends if name in _NATIVE_DELEGATES), "")
    outputs = tuple(_port(spec) for spec in signature.outputs if spec.is_tensor)
    partitions = [partition for method in audit(path).methods for partition in method.partitions]
    calls = [operator.name for partition in partitions for operator in partition.operators or ()]
    dtypes = sorted({dtype for partition in partitions for dtype in partition.dtypes})
    # XNNPACK's quantized types begin with a q, and Vulkan's kernels have the bits in their names.
    quantized = [name for name in calls if any(part in name for part in ("quantize", "q4", "q8"))]
    quantized += [dtype for dtype in dtypes if dtype.startswith("q")]
    return ModelFile(
        path,
        tuple(map(_port, signature.inputs)),
        outputs,
        signature.backends,
        native_code=native,
        computes_in=next((dtype for dtype in ("bfloat16", "float16") if dtype in dtypes), ""),
        quantized_operator=next(iter(quantized), ""),
        is_opaque=any(partition.operators is None for partition in partitions),
    )


def _port(spec: TensorSpec) -> Port:
    return Port("", spec.dtype, spec.shape, spec.dynamic) if spec.is_tensor else Port("", NO_TENSOR + spec.dtype, ())


def _any_that_opens() -> str:
    return ", ".join(_RUN_BY.values())
