"""Which releases of ExecuTorch's runtime have a fault. The manual's page on audit has the evidence."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from workbench.results.errors import InputError


@dataclass(frozen=True)
class Affected:
    """Releases after `last_seen` count as affected until `fixed_in`: a hazard is cleared only on evidence."""

    last_seen: str
    fixed_in: str | None = None

    def __str__(self) -> str:
        ending = f"fixed in {self.fixed_in}" if self.fixed_in else "later releases have not been checked"
        return f"In ExecuTorch up to {self.last_seen}; {ending}."

    def is_fixed_in(self, release: Version) -> bool:
        return self.fixed_in is not None and release >= Version(self.fixed_in)


# By kind of hazard. The other kinds come from how the file was exported, and hold for every release.
AFFECTED = {
    "scratch-overflow": Affected("1.4.1", fixed_in="1.5.0"),
    "tanh-gelu": Affected("1.5.1", fixed_in="1.6.0"),
    "scale-dtype": Affected("1.4.1"),
    "vulkan-dim-order": Affected("1.4.1"),
}


def parse_release(release: str) -> Version:
    try:
        return Version(str(release))
    except InvalidVersion:
        raise InputError(
            f"release={release!r} is not a version. Give that of the ExecuTorch runtime in your app, such as 1.6.0."
        ) from None
