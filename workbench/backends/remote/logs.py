"""What a runner's exit status and log mean. A build may have logging off, so no line is relied on to be there."""

from __future__ import annotations

import re
import signal

from workbench.results.errors import Crashed, Refused, UnavailableError, WorkbenchError

LOADED = "Model loaded in"
CALL_DONE = "SERVER MODE DONE"
BUILD_GUIDE = "https://docs.pytorch.org/executorch/stable/using-executorch-building-from-source.html"

_PREFIX = re.compile(r"^[DIEF] [\d:.]+ executorch:\S+\] |^[VDIWEF]/.*?\(\s*\d+\): ")
_ROUTINE = re.compile(r"^[DI] [\d:.]+ executorch:|^[VDI]/ExecuTorch|^[A-Z| ]*LAYER:|XDG_RUNTIME_DIR")
_SILENT = "It logged nothing; a build with EXECUTORCH_ENABLE_LOGGING=ON would say why."
_SIGNALLED, _LAST_SIGNAL = 128, 64  # a shell reports a killed process as 128 plus the signal
_LOST_CONNECTION = (_SIGNALLED + signal.SIGHUP, _SIGNALLED + signal.SIGPIPE)
_OUT_OF_MEMORY = _SIGNALLED + signal.SIGKILL
_LONGEST_REFUSAL = 600  # characters


def notable(log: str) -> list[str]:
    return [line.strip() for line in log.splitlines() if not _ROUTINE.search(line)]


def vulkan_device(log: str) -> str | None:
    """The device that a desktop Vulkan loader names under VK_LOADER_DEBUG=layer. The runner never does."""
    found = re.search(r'Using "(.+)" with driver', log)
    return found[1] if found else None


def ending(status: int) -> str:
    try:
        return f"was killed by {signal.Signals(status - _SIGNALLED).name}"
    except ValueError:
        return f"exited with status {status}"


def load_failure(status: int, log: str) -> UnavailableError:
    if missing := re.search(r"Backend (\S+) is not registered", log):
        return UnavailableError(f"The runner was built without {missing[1]}. Build one with it: {BUILD_GUIDE}")
    if missing := re.search(r"Backend (\S+) is not available", log):
        return UnavailableError(
            f"The runner has {missing[1]}, but finds no device for it. Install the device's driver."
        )
    return UnavailableError(f"The runner could not load the model: it {ending(status)}. {_excerpt(log)}")


def call_failure(status: int, log: str, *, logs_loading: bool) -> WorkbenchError:
    """Why a process ended before its outputs were written. An UnavailableError never becomes a finding."""
    if logs_loading and LOADED not in log and CALL_DONE not in log and "Iteration " not in log:
        return load_failure(status, log)
    if re.search(r"Could not (prepare|load) inputs|Failed to open output file", log):
        return UnavailableError(f"The runner could not read its inputs or write its outputs. {_excerpt(log)}")
    if status == _OUT_OF_MEMORY or "bad_alloc" in log:
        return UnavailableError(f"The runner {ending(status)}, most likely for lack of memory. Try a smaller size.")
    if lacking := re.search(r".*not compatible with device.*", log):  # the Vulkan runtime aborts on this
        return UnavailableError(f"The device lacks a feature that the model needs: {lacking[0].strip()}")
    if refusal := re.search(r"Execution of method \S+ failed with status \w+", log):
        # The runtime returned an error, and the abort is only the runner's reaction. The first lines say why.
        reasons = [_PREFIX.sub("", line) for line in notable(log[: refusal.start()].rpartition("\n")[0])]
        return Refused(" | ".join([refusal[0], *reasons])[:_LONGEST_REFUSAL])
    if _SIGNALLED < status <= _SIGNALLED + _LAST_SIGNAL and status not in _LOST_CONNECTION:
        return Crashed(f"The runner {ending(status)}. {_excerpt(log)}".strip())
    return UnavailableError(f"The runner {ending(status)} without writing its outputs. {_excerpt(log)}".strip())


def _excerpt(log: str) -> str:
    if not re.search(r"executorch:|/ExecuTorch", log) and not notable(log):
        return _SILENT
    return " | ".join(_PREFIX.sub("", line)[:300] for line in notable(log)[-4:])
