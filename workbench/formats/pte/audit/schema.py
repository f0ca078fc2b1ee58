"""Field layouts, parsed from the FlatBuffers schemas that the installed executorch ships.

executorch's own deserializers are no use on a stranger's file: they hand it to `flatc`, which follows offsets
unchecked, and importing them loads torch. Its schemas alone are enough, and keep up with the installed release.
"""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from workbench.results.errors import UnavailableError

_DECLARATION = re.compile(r"\b(table|enum|union)\s+(\w+)\s*(?::\s*(\w+))?\s*\{(.*?)\}", re.DOTALL)
_FIELD = re.compile(r"(\w+)\s*:\s*(?:\w+\.)?(\[?\w+\]?)\s*(?:=\s*([-\w.]+))?[^;]*;")


@dataclass(frozen=True)
class Field:
    slot: int  # Place in the vtable. A union's tag sits in the slot before.
    type: str  # As the schema spells it: `uint`, `Tensor`, `[Tensor]`.
    default: str | None


@dataclass(frozen=True)
class Enum:
    scalar: str
    names: Mapping[int, str]


@dataclass(frozen=True)
class Schema:
    tables: Mapping[str, Mapping[str, Field]]
    enums: Mapping[str, Enum]
    unions: Mapping[str, Mapping[int, tuple[str, str]]]  # Tag -> the member's name and its table.


@cache
def load_schema(*files: str) -> Schema:
    """Parse `files`, given relative to the executorch package, as one schema."""
    return _parse("\n".join(package_file(file).read_text(encoding="utf-8") for file in files))


def package_file(file: str) -> Path:
    spec = importlib.util.find_spec("executorch")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, file)).is_file():
            return path
    raise UnavailableError(
        f"Reading a .pte needs {file} from the executorch package, which is not installed. "
        "Run: pip install 'numerics-workbench[executorch]'"
    )


def _parse(text: str) -> Schema:
    declarations = _DECLARATION.findall(re.sub(r"//.*", "", text))
    unions = {name: _members(body) for kind, name, _, body in declarations if kind == "union"}
    enums = {name: Enum(scalar, _values(body)) for kind, name, scalar, body in declarations if kind == "enum"}
    tables = {name: _fields(body, unions) for kind, name, _, body in declarations if kind == "table"}
    return Schema(tables, enums, unions)


def _members(body: str) -> dict[int, tuple[str, str]]:
    members = re.findall(r"(\w+)(?:\s*:\s*(\w+))?", body)
    return {tag: (name, table or name) for tag, (name, table) in enumerate(members, start=1)}


def _values(body: str) -> dict[int, str]:
    names, value = {}, -1
    for name, given in re.findall(r"(\w+)(?:\s*=\s*(-?\d+))?", body):
        value = int(given) if given else value + 1
        names[value] = name
    return names


def _fields(body: str, unions: Mapping[str, object]) -> dict[str, Field]:
    fields, slot = {}, -1
    for name, type_, default in _FIELD.findall(body):
        slot += 2 if type_ in unions else 1
        fields[name] = Field(slot, type_, default or None)
    return fields
