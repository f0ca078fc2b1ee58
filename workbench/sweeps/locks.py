"""One job at a time on a device, and one sweep at a time in a folder, among all of a user's processes on a machine."""

from __future__ import annotations

import fcntl
import fnmatch
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.backends.spec import Spec
from workbench.results.errors import InputError, UnavailableError


@contextmanager
def device_lock(spec: Spec, check: Callable[[], None]) -> Iterator[None]:
    """Waits for the device. Two jobs on one would share its memory and change each other's timing."""
    if (device := device_of(spec)) is None:
        yield
        return

    def wait() -> None:
        check()
        time.sleep(0.05)

    with _lock(f"device {device}", wait):
        yield


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    def refuse() -> None:
        raise InputError(f"Another sweep is running in {folder}. Wait for it, or choose another folder for out.")

    with _lock(f"folder {folder.resolve()}", refuse):
        yield


def device_of(spec: Spec) -> str | None:
    """The same for backends that run on the same device. None for this machine's CPU, which jobs may share."""
    info, variables = spec.info, {**os.environ, **spec.env}
    if info.device == "cpu" and not spec.get("plugin"):  # a plugin may take the work elsewhere
        return None
    kind, _, index = (info.device or spec.name).partition(":")
    # A lab gives each worker its own device by a variable such as CUDA_VISIBLE_DEVICES. A container's runtime sets
    # NVIDIA_VISIBLE_DEVICES, alike for every process in it.
    names = sorted(name for pattern in info.device_variables for name in fnmatch.filter(variables, pattern))
    visible = next((variables[name] for name in names if not name.startswith("NVIDIA")), "").split(",")
    by_position = {str(position): device for position, device in enumerate(visible) if device}
    index = index or "0"
    return f"{kind}:{by_position.get(index, index)}"


@contextmanager
def _lock(name: str, busy: Callable[[], None]) -> Iterator[None]:
    """The system drops a lock when its process dies, so a killed worker blocks nobody."""
    folder = Path(tempfile.gettempdir()) / f"workbench-locks-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        path = folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise UnavailableError(f"Cannot write to {folder}: {error.strerror}. Point TMPDIR at another folder.") from None
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                busy()
        yield
    finally:
        os.close(descriptor)
