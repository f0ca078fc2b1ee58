"""Reads an IR that may come from a stranger."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from workbench.formats.checks import MOST_OPERATORS, damaged, needs_foreign_code, read_whole, weights_beside
from workbench.formats.operations import Operation
from workbench.results.errors import InputError

_MOST_BYTES = 128 << 20  # A large language model has 3 MB of XML.
_MOST_DEPTH = 64  # Each loop in a loop adds three levels.
_FIRST_VERSION = 10
_OWN_OPERATORS = re.compile(r"opset\d+|ie_internal_opset|experimental|util")
_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


@dataclass(frozen=True, eq=False)
class IrModel:
    """A value is named by its layer's id and its port's, as in "12:1"."""

    root: Element
    parameters: dict[str, Element]  # the layer of each, by its value
    constants: dict[str, Element]
    results: list[tuple[str, Element]]
    operations: list[Operation]  # Each one's `parsed` is its layer.
    ports: dict[str, Element]  # that give each value


def load_ir(path: Path) -> tuple[IrModel, dict[str, Path]]:
    """With its data file."""
    root = _parse(path)
    layers = list(root.iter("layer"))
    if len(layers) > MOST_OPERATORS:
        raise damaged(path, f"it has {len(layers):,} layers")
    for layer in layers:
        if not _OWN_OPERATORS.fullmatch(layer.get("version", "")):
            raise needs_foreign_code(path, layer.get("type", ""), "OpenVINO")
    try:
        model = _wired(root)
        needed = max((_end_of(layer) for layer in layers if layer.get("type") == "Const"), default=0)
    except (KeyError, ValueError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise damaged(path, why[:200]) from None
    data = weights_beside(path, needed=needed > 0)
    for name, file in data.items():
        if needed > (size := file.stat().st_size):
            raise damaged(path.with_name(name), f"it holds {size:,} bytes, but {path.name} needs {needed:,}")
    return model, data


def settings_of(layer: Element) -> dict[str, str]:
    data = layer.find("data")
    return {} if data is None else data.attrib


def numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",") if each.strip()]


def dtype_named(name: str) -> str:
    """NumPy's or torch's name for "f32" or "FP32", as layers and ports spell it. Others stay, such as "nf4"."""
    name = name.lower().replace("fp", "f")
    if parts := re.fullmatch(r"(f|bf|i|u)(\d+)", name):
        return _KINDS[parts[1]] + parts[2]
    return "bool" if name == "boolean" else name


def is_quantized(element_type: str) -> bool:
    """Whether a weight of this type is."""
    return bool(re.fullmatch(r"u?int[1-8]|nf4|f[48]e\w+", dtype_named(element_type)))


def _parse(path: Path) -> Element:
    content = read_whole(path, _MOST_BYTES)
    try:
        root = ElementTree.fromstring(content, ElementTree.XMLParser(target=_Builder()))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise damaged(path, f"its XML is not valid ({error})") from None
    if root.tag != "net" or root.find("layers") is None:
        raise InputError(f"{path.name} is XML, but no OpenVINO model. Pass the file that openvino.save_model wrote.")
    version = root.get("version", "")
    if not re.fullmatch(r"[0-9]{1,3}", version) or int(version) < _FIRST_VERSION:
        raise InputError(f"{path.name} has IR version {version!r}, which OpenVINO no longer reads. Convert it again.")
    return root


class _Builder(ElementTree.TreeBuilder):
    depth = 0

    def doctype(self, *_: object) -> None:
        """Entities could expand without end, or name other files."""
        raise ValueError("an IR has no DOCTYPE")

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        self.depth += 1
        if self.depth > _MOST_DEPTH:
            raise ValueError("it is nested too deeply")
        return super().start(tag, attributes)

    def end(self, tag: str, /) -> Element:
        self.depth -= 1
        return super().end(tag)


def _wired(root: Element) -> IrModel:
    """Raises KeyError or ValueError."""
    model = IrModel(root, {}, {}, [], [], {})
    layers = root.findall("layers/layer")
    if len({int(layer.attrib["id"]) for layer in layers}) < len(layers):
        raise ValueError("two layers have the same id")
    sources = {
        _value(edge.attrib["to-layer"], edge.attrib["to-port"]): _value(
            edge.attrib["from-layer"], edge.attrib["from-port"]
        )
        for edge in root.iterfind("edges/edge")
    }
    for layer in layers:
        for port in layer.iterfind("output/port"):
            model.ports[_value(layer.attrib["id"], port.attrib["id"])] = port
    for layer in layers:
        kind, name, number = layer.attrib["type"], layer.get("name", ""), layer.attrib["id"]
        inputs = tuple(sources.get(_value(number, port.attrib["id"]), "") for port in layer.iterfind("input/port"))
        outputs = tuple(_value(number, port.attrib["id"]) for port in layer.iterfind("output/port"))
        if not model.ports.keys() >= set(inputs):
            raise ValueError(f"no edge leads to an input of the layer {name!r}")
        if kind in ("Parameter", "Const"):
            if len(outputs) != 1 or not {"shape", "element_type"} <= settings_of(layer).keys():
                raise ValueError(f"the layer {name!r} lacks its output, its shape or its type")
            (model.parameters if kind == "Parameter" else model.constants)[outputs[0]] = layer
        elif kind == "Result":
            model.results.extend((value, layer) for value in inputs)
        else:
            model.operations.append(Operation(kind, name, _module(name), inputs, outputs, layer))
    if not model.results:
        raise ValueError("it has no Result")
    return model


def _value(layer: str, port: str) -> str:
    return f"{int(layer)}:{int(port)}"


def _end_of(constant: Element) -> int:
    """Of its bytes in the .bin."""
    settings = settings_of(constant)
    offset, size = int(settings["offset"]), int(settings["size"])
    shape, dtype = numbers(settings["shape"]), dtype_named(settings["element_type"])
    bits = re.fullmatch(r"[a-z]+(8|16|32|64)", dtype)
    if min(offset, size, *shape) < 0 or (bits and size < math.prod(shape) * int(bits[1]) // 8):
        raise ValueError(f"the bytes of the constant {constant.get('name')!r} do not fit its shape")
    return offset + size


def _module(name: str) -> str:
    """The converter of traces writes __module.blocks.0.act/aten::gelu/Gelu."""
    traced = re.match(r"__module\.([\w.]+)/", name)
    return traced[1] if traced else ""
