"""The binary formats that describe themselves: .npy, .npz, .safetensors and .pt."""

from __future__ import annotations

import functools
import math
import pickle
import pickletools
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import torch
from safetensors import safe_open

from workbench.readers.tensors.stored import MAX_TENSORS, StoredTensor, check_unpacked, reading
from workbench.results.errors import InputError

_SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_MAX_NPY_HEADER_BYTES = 10_000  # This is NumPy's own default limit.
_MAX_PICKLE_BYTES = 4 * 2**20  # It holds names and shapes only; the values lie beside it.
# A pickle may name only these. torch's `weights_only` also allows calls that allocate any amount of memory.
_TENSOR_GLOBALS = re.compile(
    r"torch\._utils _rebuild_(tensor_v[23]|parameter)|torch (\w+Storage|Size|u?int\d+|b?float\w+|bool)"
    r"|collections OrderedDict"
)


def scan_npy(path: Path) -> list[StoredTensor]:
    def read() -> torch.Tensor:
        with reading(path, ".npy"), path.open("rb") as file:
            return _npy_tensor(file)

    with reading(path, ".npy"), path.open("rb") as file:
        return [StoredTensor("", *_npy_header(file, path.stat().st_size, path), read)]


def scan_npz(path: Path) -> list[StoredTensor]:
    def read(member: zipfile.ZipInfo) -> torch.Tensor:
        with reading(path, ".npz"), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return _npy_tensor(file)

    stored = []
    with reading(path, ".npz"), zipfile.ZipFile(path) as archive:
        for member in _members(archive, path):
            with archive.open(member) as file:
                header = _npy_header(file, member.file_size, path)
            stored.append(StoredTensor(member.filename.removesuffix(".npy"), *header, functools.partial(read, member)))
    return stored


def scan_safetensors(path: Path) -> list[StoredTensor]:
    def read(name: str) -> torch.Tensor:
        with reading(path, "safetensors"), safe_open(path, "pt") as file:
            return file.get_tensor(name).clone()  # A view would change if the file did.

    stored = []
    with reading(path, "safetensors"), safe_open(path, "pt") as file:
        names = file.keys()
        check_unpacked(path, len(names), 0)
        for name in names:
            part = file.get_slice(name)
            if (dtype := _SAFETENSORS_DTYPES.get(part.get_dtype())) is None:
                raise InputError(f"{path.name} holds a tensor of {part.get_dtype()}. Save it as float32.")
            stored.append(
                StoredTensor(name, tuple(part.get_shape()), dtype, functools.partial(read, name), ordered=False)
            )
    return stored


def scan_pt(path: Path) -> list[StoredTensor]:
    def read(index: int) -> torch.Tensor:
        with reading(path, "a PyTorch file"):
            return _pt_tensors(path)[index][1].detach().clone()

    with reading(path, "a PyTorch file"):
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"{path.name} is not an archive from torch.save: it is cut short, raw, or from before PyTorch 1.6. "
                "Name raw bytes .bin, or save it again."
            )
        with zipfile.ZipFile(path) as archive:
            for member in _members(archive, path):
                if member.filename.endswith("constants.pkl"):
                    raise InputError(f"{path.name} is TorchScript, which holds code. Save tensors with torch.save.")
                if member.filename.lower().endswith(".pkl") and not _holds_only_tensors(archive, member):
                    raise _more_than_tensors(path)
        tensors = _pt_tensors(path)
        return [
            StoredTensor(name, tuple(tensor.shape), tensor.dtype, functools.partial(read, index))
            for index, (name, tensor) in enumerate(tensors)
        ]


def _members(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    # A stored or deflated member never gives more bytes than it declares, so the declared sizes bound a zip bomb.
    # Other compression methods unpack a whole block before that is checked, so they are refused.
    members = archive.infolist()
    check_unpacked(path, len(members), sum(member.file_size for member in members))
    if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
        raise InputError(f"{path.name} is compressed in a way that NumPy and PyTorch never use. Save it again.")
    return members


def _npy_header(file: IO[bytes], size: int, path: Path) -> tuple[tuple[int, ...], torch.dtype]:
    version = np.lib.format.read_magic(file)
    if version != (1, 0):  # Later versions are for records, and may declare a header of 4 GB.
        start = file.tell()
        if int.from_bytes(file.read(4), "little") > _MAX_NPY_HEADER_BYTES:
            raise ValueError("its header is too long")
        file.seek(start)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.kind not in "fiub":
        raise InputError(f"{path.name} holds {dtype} values, not plain numbers. Save an array of floats or integers.")
    needed = math.prod(shape) * dtype.itemsize
    held = size - file.tell()
    if needed != held:
        raise InputError(
            f"{path.name} declares {dtype} of shape {shape}, which needs {needed:,} bytes, but holds {held:,}. "
            "Copy it again, and save one array a file."
        )
    return tuple(shape), torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def _npy_tensor(file: IO[bytes]) -> torch.Tensor:
    array = np.lib.format.read_array(file, allow_pickle=False)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _holds_only_tensors(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    if member.file_size > _MAX_PICKLE_BYTES:
        return False
    steps = pickletools.genops(archive.read(member))
    return all(_TENSOR_GLOBALS.fullmatch(str(argument)) for step, argument, _ in steps if step.name == "GLOBAL")


def _more_than_tensors(path: Path) -> InputError:
    return InputError(
        f"{path.name} is damaged or holds more than plain tensors, and loading the rest could run code. "
        "Save a CPU tensor, or a tuple or dict of them."
    )


def _pt_tensors(path: Path) -> list[tuple[str, torch.Tensor]]:
    with zipfile.ZipFile(path) as archive:
        # A memory map reads no values until they are wanted, but it would mistake compressed bytes for values.
        mapped = all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        # torch's own message tells the reader to turn the protection off.
        raise _more_than_tensors(path) from None
    tensors = []
    for count, (name, value) in enumerate(_walk(content, "")):
        if count > 2 * MAX_TENSORS:  # A pickle can nest shared lists into billions of items.
            raise InputError(f"{path.name} holds over {MAX_TENSORS:,} items. Save one run a file.")
        if isinstance(value, torch.Tensor):
            tensors.append((name, value))
    return tensors


def _walk(value: object, name: str) -> Iterator[tuple[str, object]]:
    yield name, value
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            label = str(key)[:200] if isinstance(key, str | int) else "item"
            yield from _walk(item, f"{name}.{label}" if name else label)
