"""A private copy of Mesa's software Vulkan driver (lavapipe) and of the Vulkan loader, in the user's cache folder.

ONNX Runtime's WebGPU plugin refuses the lavapipe of some distributions, Debian 12's among them. conda-forge's is new
enough, and installs without root or conda. Nothing outside the cache folder changes.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from workbench.environment import vulkan
from workbench.environment.vulkan_query import LOADER_VARIABLE
from workbench.results.errors import UnavailableError

INSTALL_COMMAND = "workbench backends --install-software-vulkan"
FOLDER_IN_CACHE = "numerics-workbench/software-vulkan"

# One release series: the driver must also load beside the system's C++ library, which torch has loaded first.
_PACKAGES = ("mesa-lavapipe 26.2.*", "libvulkan-loader >=1.4")


@dataclass(frozen=True)
class Installation:
    folder: Path

    @property
    def manifest(self) -> Path:
        """For VK_DRIVER_FILES. It is written last, so it also marks a finished installation."""
        return self.folder / "lavapipe.json"

    @property
    def loader(self) -> Path:
        return self.folder / "lib" / "libvulkan.so.1"

    def survey(self) -> vulkan.Survey:
        return vulkan.survey({"VK_DRIVER_FILES": str(self.manifest), LOADER_VARIABLE: str(self.loader)})

    def __str__(self) -> str:
        return f"Mesa's software Vulkan driver is in {self.folder}"


def installed() -> Installation | None:
    here = _location()
    return here if here.manifest.is_file() and here.loader.is_file() else None


def install() -> Installation:
    """Download the driver unless a working one is there already (about 300 MB on disk). Raises UnavailableError."""
    if sys.platform != "linux":
        raise UnavailableError("The software Vulkan driver is offered for Linux only. Install your GPU's own driver.")
    here = _location()
    try:
        here.folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(here.folder.with_suffix(".lock")):
            if not (installed() and here.survey().devices):
                _replace(here)
    except OSError as error:
        raise UnavailableError(
            f"The software Vulkan driver cannot be written to {here.folder} ({error.strerror}). "
            "Set XDG_CACHE_HOME to a folder with 1 GB free."
        ) from error
    return here


def _location() -> Installation:
    """Workers ask too, in environments that have only torch and the engine, so no library finds the cache folder."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Installation(Path(cache, FOLDER_IN_CACHE).absolute())


def _replace(here: Installation) -> None:
    _download(here.folder)
    # conda-forge's manifest holds an absolute path. With a relative one the folder can be moved.
    manifest = json.loads(next(here.folder.glob("share/vulkan/icd.d/lvp_icd*.json")).read_text())
    manifest["ICD"]["library_path"] = "./lib/libvulkan_lvp.so"
    here.manifest.write_text(json.dumps(manifest, indent=2))
    if problem := here.survey().problem:
        here.manifest.unlink()
        raise UnavailableError(
            f"The software Vulkan driver was downloaded but does not start: {problem}. "
            "Install your distribution's lavapipe instead (mesa-vulkan-drivers)."
        )


def _download(folder: Path) -> None:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    try:
        import rattler
    except ImportError as error:
        raise UnavailableError("Installing the software Vulkan driver needs: pip install py-rattler") from error

    async def fetch(downloads: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            _PACKAGES,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        shutil.rmtree(folder, ignore_errors=True)
        await rattler.install(records, folder, cache_dir=downloads / "packages", show_progress=sys.stderr.isatty())

    # A thread of its own, because a notebook's thread already runs an event loop.
    with tempfile.TemporaryDirectory(dir=folder.parent) as downloads, ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, fetch(Path(downloads))).result()
        except Exception as error:  # rattler's errors share no narrower class
            raise UnavailableError(
                f"The software Vulkan driver could not be installed from conda-forge: {' '.join(str(error).split())}. "
                "Check the network, or install your distribution's lavapipe (mesa-vulkan-drivers)."
            ) from error


if __name__ == "__main__":
    try:
        print(install())
    except UnavailableError as error:
        sys.exit(str(error))
