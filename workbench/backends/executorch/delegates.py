"""The delegates in a user's .pte, which may be others than the SPEC's name says, or unknown to us."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from workbench.formats.protocol import ModelFile
from workbench.formats.pte.audit.declared import VULKAN, XNNPACK
from workbench.results.errors import InputError, UnavailableError

# Only these backends can name the device that such a delegate runs on, and know what it computes in.
_NEED_THEIR_BACKEND = {
    VULKAN: "executorch-vulkan",
    "QnnBackend": "executorch-qnn",
    "OpenvinoBackend": "executorch-openvino",
}


def check_delegates(file: ModelFile, own: str | None) -> None:
    """Raises if the file is not for the backend whose delegate is `own`. The plain one takes any that it can name."""
    needed = file.delegates
    if own not in needed and (_NEED_THEIR_BACKEND.keys() & needed or (own and needed)):
        lowered = " and ".join(sorted(needed))
        raise InputError(f"{file.path.name} is lowered to {lowered}. Run it on {backend_for(needed)}.")


def backend_for(delegates: Sequence[str]) -> str:
    plain = "executorch-xnnpack" if XNNPACK in delegates else "executorch"
    return next((_NEED_THEIR_BACKEND[name] for name in delegates if name in _NEED_THEIR_BACKEND), plain)


def check_registered(delegates: Sequence[str]) -> None:
    """Worker."""
    from executorch.runtime import Runtime

    if missing := [name for name in delegates if not Runtime.get().backend_registry.is_available(name)]:
        raise UnavailableError(
            f"The .pte needs the delegate {missing[0]}, which this executorch lacks. Pass runner=PATH for an "
            "executor_runner that is built with it, or plugin=MODULE if importing a module registers it."
        )


def with_delegates(facts: Mapping[str, str], kernels: str, own: str | None, held: Sequence[str]) -> dict[str, str]:
    """The facts of a backend that calls its delegate `kernels`, as they are for a file that holds these."""
    known = {XNNPACK: "XNNPACK", own: kernels}
    names = [known.get(name, name) for name in held]
    engine = facts["engine"].replace(f", {kernels}", f", {' and '.join(names) or 'CPU kernels'}", 1)
    unknown = " and ".join(name for name in held if name not in (own, XNNPACK))
    device = f"{facts['device']}, or whichever device {unknown} takes" if unknown else facts["device"]
    return {**facts, "engine": engine, "device": device}
