"""Reads a `.param` that may come from a stranger, and finds each layer's weights in its `.bin`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from workbench.formats.checks import MOST_OPERATORS, damaged, needs_foreign_code, read_whole, weights_beside
from workbench.formats.ncnn.layers import KNOWN, Layer, Stored, declared_shape, shape_wanted, stored_by
from workbench.results.errors import InputError

MAGIC = "7767517"
TAGS = {"float32": 0, "float16": 0x01306B47, "int8": 0x000D4B38}
OLD_ARRAY = -23300  # The setting -23303 is the array 3, with its length in front.
_OTHER_TAG_OF_FLOAT32 = 0x0002C056
_TABLE = 256 * 4  # Any other tag is followed by a table of floats, and then by a byte for each weight.
_MOST_BYTES = 32 << 20
_MOST_SETTINGS = 32
_LONGEST_WORD = 255
_WORD = re.compile(r'(?:[^\s"]|"[^"]*")+')
_SETTING = re.compile(r"(-?[0-9]{1,5})=(.+)")


class Span(NamedTuple):
    """Where one array lies in the .bin, without its tag."""

    offset: int
    length: int
    dtype: str  # "table" for one that is looked up


@dataclass(frozen=True, eq=False)
class NcnnModel:
    layers: Sequence[Layer]
    spans: Sequence[Sequence[Span]] | None  # of each layer. None if a layer stores them in a way that is not known.

    @property
    def inputs(self) -> list[str]:
        return [name for layer in self.layers if layer.kind == "Input" for name in layer.outputs]

    @property
    def outputs(self) -> list[str]:
        """Those that pnnx names as such, or else the values that no layer reads."""
        made = [name for layer in self.layers for name in layer.outputs]
        read = {name for layer in self.layers for name in layer.inputs}
        named = sorted((name for name in made if re.fullmatch("out[0-9]+", name)), key=lambda name: (len(name), name))
        return named if "out0" in named else [name for name in made if name not in read]


def load_ncnn(path: Path) -> tuple[NcnnModel, dict[str, Path]]:
    """With its data file."""
    layers = _layers(path)
    for layer in layers:
        if layer.kind.startswith("pnnx."):
            raise InputError(f"{path.name} is pnnx's own graph, which ncnn does not run. Pass the .ncnn.param.")
        if layer.kind not in KNOWN:
            raise needs_foreign_code(path, layer.kind, "ncnn")
    try:
        stored = [_checked(layer, path) for layer in layers]
    except NotImplementedError:
        return NcnnModel(layers, None), weights_beside(path, needed=True)
    data = weights_beside(path, needed=any(stored))
    if not data:
        return NcnnModel(layers, [()] * len(layers)), data
    ((name, file),) = data.items()
    with file.open("rb") as stream:
        spans = [[_next_span(stream, each) for each in own] for own in stored]
        needed = stream.tell()
    if needed != (size := file.stat().st_size):
        raise InputError(
            f"{name} holds {size:,} bytes, but the layers of {path.name} read {needed:,}. One of them is cut short or "
            "damaged, or they come from different conversions. Copy both again."
        )
    return NcnnModel(layers, spans), data


def bytes_of(span: Span) -> int:
    """Without the padding that fills its last word."""
    return (
        _TABLE + span.length if span.dtype == "table" else span.length * {"float32": 4, "float16": 2}.get(span.dtype, 1)
    )


def _next_span(stream: BinaryIO, stored: Stored) -> Span:
    dtype, offset = "float32", stream.tell()
    if stored.is_tagged:
        tag = int.from_bytes(stream.read(4), "little")
        dtypes = {_OTHER_TAG_OF_FLOAT32: "float32", **{number: name for name, number in TAGS.items()}}
        dtype, offset = dtypes.get(tag, "table"), offset + 4
    span = Span(offset, stored.length, dtype)
    stream.seek(offset + bytes_of(span) + -bytes_of(span) % 4)
    return span


def _checked(layer: Layer, path: Path) -> list[Stored]:
    try:
        stored = stored_by(layer)
        shape_wanted(layer)
        _ = layer.is_quantized, layer.kind == "Input" and declared_shape(layer)
    except ValueError:
        raise damaged(path, f"a size of the layer {layer.name!r} is no whole number") from None
    if not all(0 < each.length < 1 << 31 for each in stored):
        raise damaged(path, f"the layer {layer.name!r} has weights of an impossible size")
    return stored


def _layers(path: Path) -> list[Layer]:
    content = read_whole(path, _MOST_BYTES)
    if content.startswith(b"\xef\xbb\xbf"):
        raise InputError(f"{path.name} begins with a byte order mark, which ncnn refuses. Save it as plain UTF-8.")
    if content.startswith(int(MAGIC).to_bytes(4, "little")):
        raise InputError(f"{path.name} is the binary form that ncnn2mem writes. Pass the text that it was made from.")
    lines = [line for line in content.decode(errors="replace").splitlines() if line.strip()]
    if not lines or lines[0].strip() != MAGIC:
        raise InputError(f"{path.name} is no .param of ncnn, which is UTF-8 text whose first line is {MAGIC}.")
    counts = re.fullmatch(r"\s*([0-9]{1,9})\s+([0-9]{1,9})\s*", lines[1]) if lines[1:] else None
    if not counts or not 0 < int(counts[1]) == len(lines) - 2 <= MOST_OPERATORS:
        raise damaged(path, f"its second line does not count its {max(0, len(lines) - 2):,} layers")
    layers, made = [], set[str]()
    for line in lines[2:]:
        try:
            layer = _layer(line)
        except ValueError:
            raise damaged(path, f"ncnn cannot read the line {line.strip()[:80]!r}") from None
        if not made.issuperset(layer.inputs) or not made.isdisjoint(layer.outputs):
            raise damaged(path, f"the layer {layer.name!r} reads a blob that nothing has made, or makes one again")
        made.update(layer.outputs)
        layers.append(layer)
    if not len(made) <= int(counts[2]) <= len(made) + MOST_OPERATORS:  # ncnn would write beyond its list of them.
        raise damaged(path, f"its second line does not count its {len(made):,} blobs")
    return layers


def _layer(line: str) -> Layer:
    kind, name, reads, gives, *rest = _WORD.findall(line)
    middle, end = int(reads), int(reads) + int(gives)
    if not 0 <= middle <= end <= len(rest) or any(len(word.encode()) > _LONGEST_WORD for word in (name, *rest[:end])):
        raise ValueError(line)
    if kind not in KNOWN:  # Its settings may have any form.
        return Layer(kind, name, tuple(rest[:middle]), tuple(rest[middle:end]))
    if middle == end or (kind in ("Input", "MemoryData")) != (middle == 0):
        raise ValueError(line)
    settings = dict(map(_setting, rest[end:]))
    return Layer(kind, name, tuple(rest[:middle]), tuple(rest[middle:end]), settings)


def _setting(word: str) -> tuple[int, str]:
    if not (parts := _SETTING.fullmatch(word)):
        raise ValueError(word)
    number, value = int(parts[1]), parts[2]
    if number <= OLD_ARRAY and int(value.partition(",")[0]) != value.count(","):
        raise ValueError(word)
    if not (0 <= number < _MOST_SETTINGS or 0 <= OLD_ARRAY - number < _MOST_SETTINGS):
        raise ValueError(word)
    if not value[0].isalpha() and value[0] != '"':  # It is no text.
        for item in value.split(","):
            float(item)
    return number, value
