"""OpenVINO's IR as a `FileFormat`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from workbench.formats.openvino.graph import IrGraph
from workbench.formats.openvino.reading import IrModel, dtype_named, is_quantized, load_ir, settings_of
from workbench.formats.protocol import ModelFile, PlainPath, Port

_RANDOM = ("RandomUniform", "Multinomial")
_KEEP_STATE = ("ReadValue", "Assign")
_HALF = ("bfloat16", "float16")


class OpenVinoIr:
    suffix = ".xml"
    runs_on = "openvino"

    def read(self, path: Path) -> ModelFile:
        model, data = load_ir(path)
        kinds = list(dict.fromkeys(layer.get("type", "") for layer in model.root.iter("layer")))
        constants = map(settings_of, model.constants.values())
        stored = frozenset(dtype_named(each["element_type"]) for each in constants if "," in each["shape"])
        inputs = tuple(_input(layer, model.ports[name]) for name, layer in model.parameters.items())
        computed = {port.dtype for port in inputs} | _dtypes_that_vary(model)
        quantized = [kind for kind in kinds if kind.startswith("Fake")] + sorted(filter(is_quantized, stored))
        return ModelFile(
            self,
            path,
            inputs=inputs,
            outputs=tuple(_output(layer, model.ports[name]) for name, layer in model.results),
            parsed=model,
            data=data,
            data_shares_stem=True,
            computes_in=next((name for name in _HALF if name in computed), ""),
            weights_in=next((name for name in _HALF if name in stored), ""),
            stored_dtypes=stored,
            quantized_operator=next(iter(quantized), ""),
            random_operator=next((kind for kind in kinds if kind in _RANDOM), ""),
        )

    def graph(self, file: ModelFile) -> IrGraph | None:
        if any(each.op in _KEEP_STATE or not each.outputs for each in file.parsed.operations):
            return None
        return IrGraph(file.path, file.parsed)

    def plain_paths(self, file: ModelFile) -> Sequence[PlainPath]:
        on_the_cpu = "openvino,device=CPU,kernels=plugin,precision=f32"
        # The option makes no difference to another file, whose backend would then not be seen to be this very path.
        if file.quantized_operator:
            on_the_cpu += ",dynamic_quantization=false"
        paths = [
            PlainPath("openvino,kernels=reference", "OpenVINO's reference kernels"),
            PlainPath(on_the_cpu, "OpenVINO's CPU plugin in f32"),
        ]
        # The reference kernels would round, and add up, in the file's own half precision.
        return paths[1:] if file.computes_in else paths


IR = OpenVinoIr()


def _dtypes_that_vary(model: IrModel) -> set[str]:
    """Of the values that depend on the inputs, as a weight that is being widened does not."""
    varying = set(model.parameters)
    for operation in model.operations:
        if not varying.isdisjoint(operation.inputs):
            varying.update(operation.outputs)
    return {dtype_named(model.ports[name].get("precision", "")) for name in varying}


def _input(layer: Element, port: Element) -> Port:
    settings = settings_of(layer)
    sizes = [size.strip() for size in settings["shape"].split(",") if size.strip()]
    shape = None if sizes == ["..."] else tuple(map(_size, sizes))
    return Port(_name(layer, port), dtype_named(settings["element_type"]), shape)


def _output(layer: Element, port: Element) -> Port:
    """A port with no dimensions is a scalar, or of a rank that is not known."""
    shape = tuple(_size((dim.text or "").strip()) for dim in port.iterfind("dim"))
    dtype = dtype_named(port.get("precision", ""))
    return Port(_name(layer, port), "" if dtype in ("unspecified", "dynamic") else dtype, shape or None)


def _size(text: str) -> int | str:
    """A range, such as 1..512, is taken for an open size. The engine refuses one that is out of it."""
    return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else "?"


def _name(layer: Element, port: Element) -> str:
    """A tensor has several names, of which a converter makes up those with digits or marks."""
    names = [name for name in (layer.get("output_names") or port.get("names", "")).split(",") if name]
    return min(names or [layer.get("name", "")], key=lambda name: (not name.isidentifier(), name != layer.get("name")))
