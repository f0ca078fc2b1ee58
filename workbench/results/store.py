"""A folder that only grows: a log with one JSON event a line, and tensors named by their hash."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from workbench.results.codec import from_json, to_json
from workbench.results.errors import InputError, UnavailableError

if TYPE_CHECKING:
    import torch

R = TypeVar("R")

FORMAT = 1
INVESTIGATION_LOG = "investigation.jsonl"
SWEEP_LOG = "sweep.jsonl"
SCAN_LOG = "scan.jsonl"
LOGS = (INVESTIGATION_LOG, SWEEP_LOG, SCAN_LOG)
LOG_HEADER = json.dumps({"format": FORMAT}).encode() + b"\n"
MAX_LOG_BYTES = 1 << 30  # about a million runs
MAX_LINE_BYTES = 1 << 27
_RESERVED = re.compile(
    r"(investigation|sweep|scan)\.jsonl|report\.(json|html)|issue\.md|layers\.json|(sweep|scan)\.csv|repro_data\.pt"
    r"|repro(_\d+)?\.(py|html)"
)
_SUBFOLDERS = ("plots", "tensors", "points", "faults")


class Store:
    def __init__(self, folder: Path, log: str = INVESTIGATION_LOG) -> None:
        self.folder = folder
        self.log = folder / log
        self._made: list[Path] = []  # the files and folders that this object has made, outermost first

    @classmethod
    def create(cls, folder: str | os.PathLike[str], log: str = INVESTIGATION_LOG) -> Store:
        store = cls(check_unused(folder), log)
        try:
            store._note_missing(store.log)
            store.folder.mkdir(parents=True, exist_ok=True)
            with store.log.open("xb") as file:
                file.write(LOG_HEADER)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another folder for out.") from None
        return store

    def discard(self) -> None:
        """Take back `create` and each `put`. Whatever else the folder holds stays, and then so does the folder."""
        for path in reversed(self._made):
            with suppress(OSError):
                if path.is_dir():
                    path.rmdir()
                else:
                    path.unlink()

    def _note_missing(self, file: Path) -> None:
        self._made += [path for path in (*reversed(file.parents), file) if not os.path.lexists(path)]

    def append(self, record: object) -> None:
        line = log_line(record)
        with _saving(self.folder), self.inside(self.log).open("r+b") as file:
            # A kill or a full disk can leave half a line, which was never an event.
            end = file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.seek(max(0, end - MAX_LINE_BYTES))
                tail = file.read().rpartition(b"\n")[2]
                try:
                    json.loads(tail)
                    file.write(b"\n")
                except ValueError:
                    file.truncate(file.seek(end + 1 - len(tail)))
            file.write(line)

    def read(self, kinds: Iterable[type[R]]) -> Iterator[R]:
        """Every whole record in the log. `kinds` are the classes that it may hold."""
        by_name = {kind.__name__: kind for kind in kinds}
        if not self.inside(self.log).is_file():
            raise InputError(f"{self.folder} holds no {self.log.name}. Pass a folder that the workbench saved.")
        if self.log.stat().st_size > MAX_LOG_BYTES:
            raise InputError(f"{self.log} is larger than the limit of {MAX_LOG_BYTES >> 20} MiB.")
        with self.log.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=1):
                if not line.strip():
                    continue
                try:
                    data = json.loads(line.decode("utf-8-sig"))
                    if number == 1:
                        self._check_format(from_json(data["format"], int))
                    else:
                        yield from_json(data, by_name[data["event"]])
                except (ValueError, KeyError, TypeError, RecursionError) as error:
                    if not re.search(rb"\n|\r.", line) and len(line) < MAX_LINE_BYTES:  # a kill cut it short
                        return
                    raise InputError(f"Line {number} of {self.log} is damaged ({error}). Get a fresh copy.") from None

    def put(self, name: str, tensor: torch.Tensor) -> None:
        import torch
        from safetensors.torch import save

        if not self.has(name):
            tensor = tensor.detach().resolve_conj().contiguous()
            # safetensors has no dtype for some complex numbers, so they go as pairs of real ones.
            as_pairs = tensor.is_complex() and tensor.dtype != torch.complex64
            content = {"pairs": torch.view_as_real(tensor)} if as_pairs else {"tensor": tensor}
            self._note_missing(self._tensor_path(name))
            write_whole(self._tensor_path(name), save(content))

    def has(self, name: str) -> bool:
        return bool(name) and self._tensor_path(name).is_file()

    def get(self, name: str) -> torch.Tensor:
        import torch
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        path = self._tensor_path(name)
        if not path.is_file():  # opening a named pipe would never end
            raise InputError(f"{self.folder} holds no tensor {name}. An export has tensors only with include_data.")
        try:
            content = load_file(path)
            return torch.view_as_complex(content["pairs"]) if "pairs" in content else content["tensor"]
        except (OSError, KeyError, RuntimeError, SafetensorError) as error:
            raise InputError(f"Tensor {name} of {self.folder} is damaged ({error}). Get a fresh copy.") from None

    def _tensor_path(self, name: str) -> Path:
        if not re.fullmatch("[0-9a-f]{8,64}", name):
            raise InputError(f"{name[:70]!r} is not a tensor's hash. Take one from the hash column of runs.")
        return self.inside(self.folder / "tensors" / f"{name}.safetensors")

    def inside(self, path: Path) -> Path:
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise InputError(f"{path} is a link that leads out of its folder. Replace it with the file itself.")
        return path

    def _check_format(self, version: int) -> None:
        if version != FORMAT:
            raise InputError(
                f"{self.folder} has format {version}, and this release reads format {FORMAT}. "
                "Upgrade numerics-workbench to open it."
            )


def log_line(record: object) -> bytes:
    event = to_json({"event": type(record).__name__, **vars(record)}, tagged=True)
    return json.dumps(event, allow_nan=False).encode() + b"\n"


def is_reserved(name: str) -> bool:
    """Whether scripts and reports rely on finding a file of ours under this name."""
    return _RESERVED.fullmatch(name) is not None


def check_unused(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser()
    names = sorted(entry.name for entry in path.glob("*")) if os.path.isdir(path) else []
    for name in names:
        is_folder = (path / name).is_dir() and not (path / name).is_symlink()
        if is_reserved(name) or (name in _SUBFOLDERS and not is_folder):
            raise InputError(f"{path} already holds {name}, which is never overwritten. Choose another folder for out.")
    return path


def write_whole(path: Path, content: str | bytes) -> None:
    """Write a file so that a reader finds the old one or the new one, never a part. Replaces a link, not its target."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    try:
        with _saving(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _saving(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"Cannot save to {folder}: {error.strerror}. What was finished is kept; free some space or choose "
            "another folder."
        ) from None
