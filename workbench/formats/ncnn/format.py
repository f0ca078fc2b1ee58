"""ncnn's `.param` and `.bin` as a `FileFormat`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from workbench.formats.ncnn.graph import MOVES_VALUES, NcnnGraph
from workbench.formats.ncnn.layers import Layer, declared_shape, shape_wanted
from workbench.formats.ncnn.reading import NcnnModel, load_ncnn
from workbench.formats.protocol import ModelFile, PlainPath, Port

# Where one of these comes first, the next layer still tells the input's rank and its channels.
_KEEP_CHANNELS = (
    "Split", "Noop", "BinaryOp", "UnaryOp", "BatchNorm", "Scale", "Bias", "Clip", "ReLU", "Sigmoid", "TanH", "Swish",
    "GELU", "Padding", "Interp", "Pooling", "LayerNorm", "RMSNorm", "InstanceNorm", "GroupNorm", "Dropout",
)  # fmt: skip


class NcnnFiles:
    suffix = ".param"
    runs_on = "ncnn or ncnn-vulkan"

    def read(self, path: Path) -> ModelFile:
        model, data = load_ncnn(path)
        stored = frozenset(span.dtype for spans in model.spans or () for span in spans)
        inputs = [(layer, name) for layer in model.layers if layer.kind == "Input" for name in layer.outputs]
        return ModelFile(
            self,
            path,
            inputs=tuple(_input(model, layer, name) for layer, name in inputs),
            outputs=tuple(Port(name, "float32", None, is_guess=True) for name in model.outputs),
            parsed=model,
            data=data,
            data_shares_stem=True,
            weights_in="float16" if "float16" in stored else "",
            stored_dtypes=stored,
            quantized_operator=next((f"int8 {layer.kind}" for layer in model.layers if layer.is_quantized), ""),
        )

    def graph(self, file: ModelFile) -> NcnnGraph | None:
        return None if file.parsed.spans is None else NcnnGraph(file.path, file.parsed)

    def plain_paths(self, file: ModelFile) -> Sequence[PlainPath]:
        return [
            PlainPath("ncnn,fp16=false,optimized=false", "ncnn's plain CPU kernels in fp32"),
            PlainPath("ncnn,fp16=false,optimized=true", "ncnn's optimized CPU kernels in fp32"),
            PlainPath("ncnn-vulkan,fp16=false,device=software", "ncnn's shaders in fp32, on a software driver"),
        ]


NCNN = NcnnFiles()


def _input(model: NcnnModel, layer: Layer, name: str) -> Port:
    """Most files declare no shape. The first layers then tell what they can of it. The batch is 1, and in front."""
    if any(each.kind == "Embed" for each in _readers(model, name, ("Split", *MOVES_VALUES))):
        return Port(name, "int32", (1, *(declared_shape(layer) or ("?",))), is_guess=True)
    if declared := declared_shape(layer):
        return Port(name, "float32", (1, *declared), is_guess=True)
    for reader in _readers(model, name, _KEEP_CHANNELS):
        if wanted := shape_wanted(reader):
            shape = 1, *("?" if size is None else size for size in wanted)
            return Port(name, "float32", shape, is_guess=not reader.is_convolution)
    return Port(name, "float32", (1, 3, "?", "?"), is_guess=True)


def _readers(model: NcnnModel, name: str, through: Sequence[str]) -> list[Layer]:
    """The layers that take this blob as their first input, as it is or after layers of these kinds."""
    carriers, readers = {name}, []
    for layer in model.layers:
        if layer.inputs and layer.inputs[0] in carriers:
            readers.append(layer)
            if layer.kind in through:
                carriers.update(layer.outputs)
    return readers
