"""Which releases of a package are published, and which of them the workbench supports.

uv has no command that lists releases. Asking it again and again for the newest below the last one does the same, and
leaves mirrors, passwords, yanked releases and pre-releases to uv.
"""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from workbench.environment.releases.installer import InstallerFailed, NoSolution, run_uv
from workbench.results.errors import InputError, UnavailableError

_NEAR = 3  # releases to name on each side of one that does not exist


def newest(package: str, check: Callable[[], None]) -> Version:
    """Asked of the index each time. It may be a release that has no wheel for this Python."""
    try:
        found = _newest_matching(package, "", check, [f"--refresh-package={package}"])
    except InstallerFailed as error:
        raise UnavailableError(
            f"The package index does not answer, so the newest release of {package} cannot be known ({error}). "
            "Check the network, or name a release that `workbench releases` lists."
        ) from None
    if found is None:
        raise UnavailableError(f"The package index has no wheel of {package}. Check which index pip or uv is set to.")
    return found


def published(package: str, check: Callable[[], None]) -> Iterator[Version]:
    """The supported releases, newest first."""
    release: Version | None = newest(package, check)
    oldest = oldest_supported(package)
    while release is not None and (oldest is None or release >= oldest):
        yield release
        try:
            release = _newest_matching(package, f"<{release}", check)
        except InstallerFailed as error:
            raise UnavailableError(f"The releases of {package} cannot be listed ({error}).") from None


def check_published(package: str, release: Version, check: Callable[[], None]) -> None:
    if _newest_matching(package, f"=={release}", check) is not None:
        return
    known = sorted(published(package, check))
    if release not in known:  # one that needs a newer Python is listed, though it matches nothing by itself
        near = [other for other in known if other < release][-_NEAR:]
        near += [other for other in known if other > release][:_NEAR]
        raise InputError(
            f"{package} has no release {release}. The nearest are {', '.join(map(str, near))}; "
            "release=latest takes the newest."
        )


def check_supported(package: str, release: Version) -> None:
    oldest = oldest_supported(package)
    if oldest is not None and release < oldest:
        raise InputError(f"release={release} is older than the workbench supports. Use {package} {oldest} or later.")


def oldest_supported(package: str) -> Version | None:
    """The lower bound in the workbench's own requirements. None for a third party's engine."""
    requirements: list[Requirement] = []
    with contextlib.suppress(metadata.PackageNotFoundError):  # a checkout that was never installed
        requirements = [Requirement(text) for text in metadata.requires("numerics-workbench") or ()]
    own = [found for found in requirements if canonicalize_name(found.name) == canonicalize_name(package)]
    bounds = [Version(bound.version) for found in own for bound in found.specifier if bound.operator == ">="]
    return min(bounds, default=None)


def installed(package: str) -> Version | None:
    try:
        return Version(metadata.version(package))
    except metadata.PackageNotFoundError:
        return None


def compile_requirements(requirements: Sequence[str], flags: Sequence[str], check: Callable[[], None]) -> str:
    """The output of `uv pip compile`, for this Python."""
    with tempfile.TemporaryDirectory(prefix="workbench-uv-") as folder:
        file = Path(folder, "requirements.in")
        file.write_text("\n".join(requirements), encoding="utf-8")
        return run_uv(["pip", "compile", str(file), f"--python={sys.executable}", "--no-header", *flags], check)


def _newest_matching(package: str, bound: str, check: Callable[[], None], flags: Sequence[str] = ()) -> Version | None:
    # With --universal there is a line for each range of Pythons, so a release that dropped ours is still seen.
    flags = ["--no-deps", "--no-annotate", "--universal", f"--only-binary={package}", *flags]
    try:
        lines = compile_requirements([package + bound], flags, check).splitlines()
    except NoSolution:
        return None
    pins = [pin for line in lines if "==" in line for pin in Requirement(line).specifier]
    return max(Version(Version(pin.version).public) for pin in pins)
