"""One job at a time on a device, and one sweep at a time in a folder, among all of a user's processes on a machine."""

from __future__ import annotations

import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from workbench.backends.spec import Spec
from workbench.results.errors import InputError, UnavailableError

_ON_THE_CPU = ("cpu", "executorch", "executorch-xnnpack", "onnxruntime", "inductor")
_MOVES_IT = ("via", "provider", "device", "plugin")  # options that take one of those elsewhere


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
    variables = {**os.environ, **spec.env}
    if via := spec.get("via"):
        return f"{via} {spec.get('host') or spec.get('serial') or variables.get('ANDROID_SERIAL', '')}"
    if spec.name in _ON_THE_CPU and all("cpu" in str(spec.get(key) or "cpu").lower() for key in _MOVES_IT):
        return None
    named = str(spec.get("device") or spec.name)
    kind, _, index = ("vulkan" if "vulkan" in named else named).partition(":")
    # A lab gives each worker its own device by a variable such as CUDA_VISIBLE_DEVICES.
    visible = next((variables[name] for name in sorted(variables) if _picks_devices(name)), "").split(",")
    position = int(index or 0)
    return f"{kind}:{visible[position] if visible[0] and position < len(visible) else position}"


def _picks_devices(name: str) -> bool:
    # A container's runtime sets NVIDIA_VISIBLE_DEVICES, alike for every process in it.
    return name == "ETVK_DEVICE_INDEX" or (name.endswith("_VISIBLE_DEVICES") and not name.startswith("NVIDIA"))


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
