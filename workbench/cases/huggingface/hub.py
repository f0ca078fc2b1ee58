"""Finds a model's files in a folder or on the Hugging Face Hub. No code or pickle is ever fetched.

A source is a folder, or an id such as `owner/model` or `owner/model@revision`. The cache comes before the Hub, so that
a second run needs no network and gets the same weights.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from workbench.readers.checks import first_line, install_command, require
from workbench.results.errors import InputError, UnavailableError, WorkbenchError

_CONFIGS = ("config.json", "vae/config.json")  # A diffusers pipeline keeps its autoencoder in `vae`.


class MissingError(InputError):
    """There is no such model, or it lacks a file that is needed."""


class DownloadError(UnavailableError):
    """The Hub cannot be reached, or will not give the file."""


@dataclass(frozen=True)
class WeightFiles:
    paths: list[Path]
    variant: str | None  # As `from_pretrained` takes it: "fp16" for model.fp16.safetensors.


def find_file(source: str, *names: str) -> Path | None:
    """The local path of one of these files, or None if the model has none of them.

    Every name is looked for on disk before any is asked of the Hub: the cache holds a model's files, but seldom a
    record of the files that the model does not have.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return next((folder / name for name in names if (folder / name).is_file()), None)
    repository, revision = _pinned(source)
    cached = {name: _client().try_to_load_from_cache(repository, name, revision=revision) for name in names}
    if path := next((path for path in cached.values() if isinstance(path, str)), None):
        return Path(path)
    # The client gives None where it knows nothing, and a marker for a file that it knows to be absent.
    downloads = (_download(repository, revision, name) for name, known in cached.items() if known is None)
    return next(filter(None, downloads), None)


def find_optional_file(source: str, *names: str) -> Path | None:
    """As `find_file`, but None also when the Hub cannot be asked. The caller must say what it did without the file."""
    try:
        return find_file(source, *names)
    except DownloadError:
        return None


def provenance(source: str) -> list[str]:
    """A note that names the commit which a Hub model's files came from. There is none for a folder."""
    if Path(source).expanduser().is_dir():
        return []
    repository, commit = _pinned(source)
    return [f"The weights are those of {repository} at commit {commit}."]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Save or download the model again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object. Save or download the model again.")
    return content


def read_config(source: str) -> tuple[dict[str, Any], str]:
    """The model's configuration, and the subfolder that holds it."""
    folder = Path(source).expanduser()
    path = find_file(source, *_CONFIGS)
    if path is None and folder.is_dir():
        raise MissingError(f"{source} has no config.json. Give the folder that save_pretrained wrote, or FILE.py:FUNC.")
    if path is None:
        raise DownloadError(
            f"Cannot download config.json of {source}: the Hub, or its mirror, has no such file. Check the name, or "
            "give a folder that holds the model."
        )
    return read_json(path), "vae/" if path.parent.name == "vae" and path.parent != folder else ""


def check_not_quantized(source: str) -> None:
    """By its configuration, since loading such a checkpoint may download kernels, or quietly change its weights."""
    pending = [read_config(source)[0]]
    while pending:
        config = pending.pop()
        if config.get("quantization_config"):
            raise InputError(
                f"{source} is a quantized checkpoint, which has no float32 form. Give the model that it was made from, "
                "or load it yourself in FILE.py:FUNC."
            )
        pending += [part for part in config.values() if isinstance(part, dict)]


def weight_files(source: str, stem: str = "model", containing: str = "") -> WeightFiles:
    """Fetch the safetensors files: of a sharded model, those with a weight whose name has `containing` in it."""
    endings = ("safetensors", "safetensors.index.json", "fp16.safetensors", "safetensors.index.fp16.json")
    found = find_file(source, *(f"{stem}.{ending}" for ending in endings))
    if found is None:
        raise MissingError(
            f"{source} has no {stem}.safetensors. Pickled weights (.bin, .ckpt) can run code, so they are not read: "
            "convert them to safetensors, or load the model yourself in FILE.py:FUNC."
        )
    variant = "fp16" if ".fp16." in found.name else None
    if found.suffix == ".safetensors":
        return WeightFiles([found], variant)
    paths = []
    for shard in sorted({shard for key, shard in read_json(found).get("weight_map", {}).items() if containing in key}):
        plain = Path(shard).name == shard and shard.endswith(".safetensors")
        path = find_file(source, Path(stem).with_name(shard).as_posix()) if plain else None
        if path is None:
            raise MissingError(f"{source} lacks the safetensors shard {shard!r}. Save or download the model again.")
        paths.append(path)
    return WeightFiles(paths, variant)


def weights_under(source: str, prefix: str) -> dict[str, torch.Tensor]:
    """The weights whose names have `prefix` in them, named by what follows it. The rest is never read."""
    weights = {}
    for path in weight_files(source, containing=prefix).paths:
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
        named = re.search(r"requires the (\w+) library", str(error))  # transformers' own words
        problem = f"{named[1]}. Run: {install_command(named[1].lower())}" if named else first_line(error)
        raise UnavailableError(f"{source} needs a package that is missing: {problem}") from error
    except Exception as error:
        raise InputError(
            f"Cannot load {source}: {type(error).__name__}: {' '.join(str(error).split())[:300]} "
            "If its files are whole, build the model and its inputs yourself in FILE.py:FUNC."
        ) from error


def _client() -> Any:
    require("huggingface_hub.errors", "A Hugging Face model")
    return require("huggingface_hub", "A Hugging Face model")


def _pinned(source: str) -> tuple[str, str]:
    """The repository and the revision to read. Once the configuration is cached, the revision is its commit.

    A branch can move between two downloads, and the files of two commits land in different folders.
    """
    client = _client()
    repository, _, revision = source.partition("@")
    for name in _CONFIGS:
        try:
            cached = client.try_to_load_from_cache(repository, name, revision=revision or "main")
        except client.errors.HFValidationError:
            raise InputError(f"{source} is neither a folder nor a Hugging Face id such as owner/model.") from None
        if isinstance(cached, str):
            return repository, Path(cached).parents[name.count("/")].name
    return repository, revision or "main"


def _download(repository: str, revision: str, name: str) -> Path | None:
    client = _client()
    errors = client.errors
    try:
        # A download tries again for half a minute or more when there is no network. This request is made only once.
        with suppress(errors.HfHubHTTPError):
            url = client.hf_hub_url(repository, name, revision=revision)
            client.get_hf_file_metadata(url, timeout=client.constants.HF_HUB_ETAG_TIMEOUT)
        return Path(client.hf_hub_download(repository, name, revision=revision))
    except errors.GatedRepoError as error:
        raise DownloadError(f"{repository} is gated. Accept its terms on its page, then run: hf auth login") from error
    except errors.RepositoryNotFoundError as error:
        raise MissingError(
            f"There is no folder {repository}, and no such model on the Hugging Face Hub. Check the spelling; for a "
            "private model, run: hf auth login"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise MissingError(f"{repository} has no branch, tag or commit {revision}. Check the spelling.") from error
    except Exception as error:  # The client's errors differ between its versions and HTTP libraries.
        # A mirror answers a bare 404 for a missing file, which the client reports as a failed connection.
        answers = (getattr(raised, "response", None) for raised in (error, error.__cause__))
        if any(getattr(answer, "status_code", None) == 404 for answer in answers):
            return None
        raise DownloadError(
            f"Cannot download {name} of {repository}: {first_line(error.__cause__ or error).rstrip('.')}. "
            "Check the name and the connection, or give a folder that holds the model."
        ) from error
