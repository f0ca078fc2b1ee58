"""Spells nodes of an IR as source, for a reproducer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from workbench.formats.graph import FileNode
from workbench.formats.openvino.reading import settings_of
from workbench.formats.operations import operations_of
from workbench.results.errors import UnavailableError

_MAKE_FILE = """import tempfile
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

def make_file(inputs, constants):
    net = Element("net", version="11")
    layers, edges, sources = SubElement(net, "layers"), SubElement(net, "edges"), {{}}

    def add(kind, opset, data, reads, gives):
        number = str(len(layers))
        layer = SubElement(layers, "layer", id=number, name=number, type=kind, version=opset)
        SubElement(layer, "data", data)
        ports = SubElement(layer, "input"), SubElement(layer, "output")
        for port, name in enumerate([*reads, *gives]):
            SubElement(ports[name in gives], "port", id=str(port), precision="UNSPECIFIED")
            if name in gives:
                sources[name] = {{"from-layer": number, "from-port": str(port)}}
            else:
                SubElement(edges, "edge", {{**sources[name], "to-layer": number, "to-port": str(port)}})
        return layer

    weights = b""
    for name, x in {{**inputs, **constants}}.items():
        kind = "boolean" if x.dtype == bool else f"{{x.dtype.kind}}{{8 * x.itemsize}}"
        data = {{"element_type": kind, "shape": ",".join(map(str, x.shape))}}{packed}
        if name in constants:
            data.update(offset=str(len(weights)), size=str(x.nbytes))
            weights += x.tobytes()
        add("Const" if name in constants else "Parameter", "opset1", data, [], [name])
    {layers}
    path = Path(tempfile.mkdtemp(), "model.xml")
    path.write_bytes(tostring(net))
    path.with_suffix(".bin").write_bytes(weights)
    return path
"""
_DECOMPRESSION = 'SubElement(SubElement({layer}, "rt_info"), "attribute", name="decompression", version="0")'


def make_file_source(
    nodes: Sequence[FileNode], names: Mapping[str, str], packed: Mapping[str, Mapping[str, str]]
) -> str:
    """`packed` has the settings of the constants that are given as their bytes."""
    operations = operations_of(nodes)
    inner = [name for each in operations for name in each.outputs if name not in names]
    names = {**names, **{name: f"w{index}" for index, name in enumerate(inner)}}
    lines = []
    for each in operations:
        layer = each.parsed
        if layer.find(".//layer") is not None:
            raise UnavailableError(f"A script cannot hold the body of {each.op}, which may be private.")
        reads, gives = ([names[name] for name in values] for values in (each.inputs, each.outputs))
        line = f"add({each.op!r}, {layer.get('version')!r}, {settings_of(layer)!r}, {reads!r}, {gives!r})"
        is_decompression = layer.find("rt_info/attribute[@name='decompression']") is not None
        lines.append(_DECOMPRESSION.format(layer=line) if is_decompression else line)
    lines += [f"add('Result', 'opset1', {{}}, [{names[name]!r}], [])" for name in nodes[-1].outputs]
    declared = {names[name]: {key: own[key] for key in ("element_type", "shape")} for name, own in packed.items()}
    override = f"\n        data.update({declared!r}.get(name, {{}}))" if declared else ""
    return _MAKE_FILE.format(layers="\n    ".join(lines), packed=override)
