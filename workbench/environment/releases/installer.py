"""Runs uv against the package index that the user has configured, for uv or else for pip."""

from __future__ import annotations

import configparser
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import platformdirs
from uv import find_uv_bin

from workbench.results.errors import UnavailableError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_POLL_SECONDS = 0.1
_TRUE = ("1", "true", "yes", "on")
_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_UV_INDEX_KEYS = ("index", "index-url", "extra-index-url", "find-links", "no-index")


class InstallerFailed(UnavailableError):
    """uv ended with an error. The message is uv's own, on one line."""


class NoSolution(InstallerFailed):
    """The index answered, and has no packages that meet the requirements."""


def run_uv(
    arguments: Sequence[str], check: Callable[[], None], on_line: Callable[[str], None] = lambda line: None
) -> str:
    """What `uv ARGUMENTS` prints. `on_line` gets each of its messages as it comes, and `check` may stop it."""
    flags, variables = _from_pip() if arguments[0] == "pip" else ([], {})
    # uv obeys a uv.toml in its working folder, and ours may be an investigation that a stranger sent.
    with tempfile.TemporaryDirectory(prefix="workbench-uv-") as folder:
        printed, log = Path(folder, "printed"), Path(folder, "log")
        with printed.open("wb") as stdout, log.open("wb") as stderr:
            process = subprocess.Popen(
                [find_uv_bin(), *arguments, *flags, "--color=never", "--no-python-downloads"],
                cwd=Path(folder).anchor,
                env=_with_absolute_paths({**os.environ, **variables}),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        try:
            _follow(process, log, check, on_line)
        finally:
            process.kill()
            process.wait()
        if process.returncode:
            said = _complaint(log.read_text(errors="replace")) or f"uv ended with status {process.returncode}"
            raise (NoSolution if "No solution found" in said else InstallerFailed)(said)
        return printed.read_text(encoding="utf-8")


def _follow(
    process: subprocess.Popen[bytes], log: Path, check: Callable[[], None], on_line: Callable[[str], None]
) -> None:
    seen = 0
    while True:
        check()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        lines = log.read_text(errors="replace").split("\n")[:-1]
        for line in lines[seen:]:
            on_line(line.strip())
        seen = len(lines)
        if process.returncode is not None:
            return


def _complaint(log: str) -> str:
    """The error at the end of uv's messages, without the lines that it draws beside it."""
    start = re.search(r"^\s*(error:|×)", log, re.MULTILINE)
    text = log[start.end() :] if start else log[-400:]
    return " ".join(re.sub("[│├╰─▶]", " ", text).split())[:600].rstrip(".")


def _from_pip() -> tuple[list[str], dict[str, str]]:
    """pip's index settings as uv's flags and variables, unless uv has an index of its own. uv reads none of pip's.

    Addresses go in variables, since they may hold a password and anyone can read a command line.
    """
    if any(map(os.environ.get, _UV_INDEX_VARIABLES)) or any(map(_names_an_index, _uv_files())):
        return [], {}
    pip = _pip_settings()
    variables = {
        "UV_DEFAULT_INDEX": pip.get("index-url", ""),
        "UV_INDEX": " ".join(pip.get("extra-index-url", "").split()),
        "UV_FIND_LINKS": ",".join(pip.get("find-links", "").split()),
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        "SSL_CERT_FILE": pip.get("cert", ""),
    }
    # pip takes the best version from all of its indexes, where uv would stop at the first that knows the name.
    flags = ["--index-strategy=unsafe-best-match"]
    if pip.get("no-index", "").lower() in _TRUE:
        flags.append("--no-index")
    return flags, {name: value for name, value in variables.items() if value}


def _uv_files() -> list[Path]:
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [Path(named)]
    if os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        return []
    return [folder / "uv" / "uv.toml" for folder in [Path("/etc"), *_config_folders()]]


def _names_an_index(uv_file: Path) -> bool:
    try:
        settings = tomllib.loads(uv_file.read_text(encoding="utf-8"))
    except (OSError, ValueError):  # If it is there and damaged, uv says so.
        return False
    return any(key in table for table in (settings, settings.get("pip", {})) for key in _UV_INDEX_KEYS)


def _with_absolute_paths(variables: Mapping[str, str]) -> dict[str, str]:
    """uv runs in another folder than the user's."""
    changed = dict(variables)
    for name in ("SSL_CERT_FILE", "UV_CONFIG_FILE"):
        if changed.get(name):
            changed[name] = _absolute(changed[name])
    if changed.get("UV_FIND_LINKS"):
        changed["UV_FIND_LINKS"] = ",".join(map(_absolute, changed["UV_FIND_LINKS"].split(",")))
    return changed


def _absolute(place: str) -> str:
    is_url = "://" in place or place.startswith("file:")
    return place if is_url else os.path.abspath(os.path.expanduser(place))


def _pip_settings() -> dict[str, str]:
    """From pip's files and then its variables, the later winning. pip itself may not be installed to ask."""
    folders = [Path("/etc"), Path.home() / ".pip", *(folder / "pip" for folder in _config_folders()), Path(sys.prefix)]
    named = os.environ.get("PIP_CONFIG_FILE", "")
    parser = configparser.RawConfigParser()
    try:
        parser.read([] if named == os.devnull else [*(folder / "pip.conf" for folder in folders), named])
    except (configparser.Error, UnicodeError) as error:
        raise UnavailableError(f"pip's settings cannot be read: {error}. Correct that file.") from None
    pairs = [pair for section in ("global", "install") if section in parser for pair in parser[section].items()]
    pairs += [(name.removeprefix("PIP_"), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in pairs if value}


def _config_folders() -> list[Path]:
    """The system's, then the user's. On macOS both tools also read ~/.config."""
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return [platformdirs.site_config_path(), platformdirs.user_config_path(), own]
