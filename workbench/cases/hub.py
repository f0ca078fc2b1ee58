"""Finds a model's files in a folder or on the Hugging Face Hub. Only JSON and safetensors are ever fetched."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from workbench.readers.checks import first_line, require
from workbench.results.errors import InputError, UnavailableError, WorkbenchError


def find_file(source: str, name: str) -> Path | None:
    """The local path of a model's file, or None if the model is there but has no such file."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    hub = require("huggingface_hub", "A Hugging Face model")
    errors = require("huggingface_hub.errors", "A Hugging Face model")
    try:
        # The cache comes first, so that a second run neither waits for the network nor changes its weights.
        cached = hub.try_to_load_from_cache(source, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(source, name))
    except errors.HFValidationError:
        raise InputError(f"{source} is neither a folder nor a Hugging Face id such as owner/model.") from None
    except errors.GatedRepoError as error:
        raise UnavailableError(f"{source} is gated. Accept its terms on its page, then run: hf auth login") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"There is no folder {source}, and no such model on the Hugging Face Hub. Check the spelling; for a "
            "private model, run: hf auth login"
        ) from error
    except Exception as error:  # The client's errors differ between its versions and HTTP libraries.
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        # A mirror answers a bare 404 for a missing file. Only for the first file may that mean a missing model.
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if status == 404 and name != "config.json":
            return None
        raise UnavailableError(
            f"Cannot download {name} of {source}: {first_line(error.__cause__ or error).rstrip('.')}. "
            "Check the name and the connection, or give a folder that holds the model."
        ) from error


def read_json(source: str, name: str) -> dict[str, Any] | None:
    path = find_file(source, name)
    if path is None:
        return None
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save or download the model again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object. Save or download the model again.")
    return content


def read_config(source: str) -> tuple[dict[str, Any], str]:
    """The model's configuration and its subfolder: a diffusers pipeline keeps its autoencoder in `vae`."""
    for subfolder in ("", "vae/"):
        if (config := read_json(source, f"{subfolder}config.json")) is not None:
            return config, subfolder
    raise InputError(f"{source} has no config.json. Give the folder that save_pretrained wrote, or FILE.py:FUNC.")


def weight_files(source: str, stem: str = "model", containing: str = "") -> list[Path]:
    """Fetch the safetensors files: of a sharded model, those with a weight whose name has `containing` in it."""
    if single := find_file(source, f"{stem}.safetensors"):
        return [single]
    index = read_json(source, f"{stem}.safetensors.index.json")
    if index is None:
        raise InputError(
            f"{source} has no {stem}.safetensors. Pickled weights (.bin, .ckpt) can run code, so they are not read: "
            "convert them to safetensors, or load the model yourself in FILE.py:FUNC."
        )
    files = []
    for shard in sorted({shard for key, shard in index.get("weight_map", {}).items() if containing in key}):
        plain = Path(shard).name == shard and shard.endswith(".safetensors")
        path = find_file(source, Path(stem).with_name(shard).as_posix()) if plain else None
        if path is None:
            raise InputError(f"{source} lacks the safetensors shard {shard!r}. Save or download the model again.")
        files.append(path)
    return files


def weights_under(source: str, prefix: str) -> dict[str, torch.Tensor]:
    """The weights whose names have `prefix` in them, named by what follows it. The rest is never read."""
    weights = {}
    for path in weight_files(source, containing=prefix):
        with loading(source), safe_open(path, "pt") as file:
            names = file.keys()
            weights.update({name.partition(prefix)[2]: file.get_tensor(name) for name in names if prefix in name})
    return weights


@contextmanager
def loading(source: str) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except ImportError as error:
        raise UnavailableError(f"{source} needs a package that is missing: {first_line(error)}") from error
    except Exception as error:
        raise InputError(
            f"Cannot load {source}: {type(error).__name__}: {' '.join(str(error).split())[:300]} "
            "If its files are whole, build the model and its inputs yourself in FILE.py:FUNC."
        ) from error
