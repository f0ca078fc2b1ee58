"""Builds a release's environment, unless it is there already."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from workbench.environment.releases.cache import FOLDER_VARIABLE, CachedEnvironment, Contents, root
from workbench.environment.releases.installer import InstallerFailed, run_uv
from workbench.environment.releases.resolving import Release, Resolution, resolutions
from workbench.results.control import Control
from workbench.results.errors import UnavailableError
from workbench.results.records import Download

_DOWNLOADED = re.compile(r"Downloaded (\S+)")  # uv says this of each large wheel


class DoesNotStart(UnavailableError):
    """The engine fails in a new environment, in a way that another torch might cure."""


def ensure_environment(release: Release, start_engine: Callable[[Path], None], control: Control) -> CachedEnvironment:
    """The release's environment, whole, and safe from removal until this process ends. A cached one needs no network.

    Args:
        start_engine: Runs the engine with the given interpreter, or raises. Only then is a new environment kept.
    """
    environment = CachedEnvironment.of(release)
    try:
        with environment.locked(lambda: control.progress(f"waiting for another process that is installing {release}")):
            if not environment.is_whole:
                _build(environment, release, start_engine, control)
            environment.hold()
    except InstallerFailed as error:
        raise UnavailableError(
            f"{release} could not be downloaded and installed ({error}). Check the network and the free space in "
            f"{root()}. `workbench releases` lists the releases that need neither."
        ) from None
    except OSError as error:
        raise UnavailableError(
            f"Cannot keep an environment in {root()}: {error.strerror}. Set {FOLDER_VARIABLE} to another folder."
        ) from None
    return environment


def _build(
    environment: CachedEnvironment, release: Release, start_engine: Callable[[Path], None], control: Control
) -> None:
    control.progress(f"choosing the packages for {release}")
    failures = []
    for resolution in resolutions(release, control.check):
        torch = f"torch {resolution['torch'].version}"
        name = str(release) if release.package == "torch" else f"{release} with {torch}"
        with environment.draft() as draft:
            _install(draft, resolution, name, control)
            control.progress(f"checking that {name} starts")
            try:
                start_engine(draft.python)
            except DoesNotStart as error:
                failures.append(f"With {torch}: {error}")
                continue
            versions = {package: str(wheel.version) for package, wheel in resolution.items()}
            environment.adopt(draft, Contents(release.package, str(release.version), versions))
            return
    raise UnavailableError(
        f"{release} was installed, but does not start. {' '.join(failures)} "
        "Choose another release, or make an environment for it and pass python=PATH."
    )


def _install(draft: CachedEnvironment, resolution: Resolution, name: str, control: Control) -> None:
    sizes = {package: wheel.download_bytes for package, wheel in resolution.items()}
    total, done = sum(sizes.values()), 0
    # Wheels that uv has in its cache are not downloaded again, and it does not tell beforehand which those are.
    size = f"up to {tqdm.format_sizeof(total, 'B')} to download" if total else "the index gives no size"
    message = f"installing {name} ({size})"

    def count(line: str) -> None:
        nonlocal done
        if found := _DOWNLOADED.fullmatch(line):
            done += sizes.get(found[1], 0)

    def show() -> None:
        control.check()
        control.emit(Download(message, done, total))

    show()
    run_uv(["venv", str(draft.folder), f"--python={sys.executable}", "--relocatable", "--no-project"], control.check)
    pins = [f"{package}=={wheel.version}" for package, wheel in resolution.items()]
    run_uv(["pip", "install", f"--python={draft.python}", "--no-deps", *pins], show, count)
    show()  # uv may have ended between two looks at it.
