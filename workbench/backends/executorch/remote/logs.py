"""What a runner's exit status and log mean. A build may have logging off, so no line is relied on to be there."""

from __future__ import annotations

import re
from dataclasses import dataclass

from workbench.results.errors import Crashed, Refused, UnavailableError, WorkbenchError

LOADED = "Model loaded in"
CALL_DONE = "SERVER MODE DONE"
BUILD_GUIDE = "https://docs.pytorch.org/executorch/stable/using-executorch-building-from-source.html"

_PREFIX = re.compile(r"^[DIEF] [\d:.]+ executorch:\S+\] |^[VDIWEF]/.*?\(\s*\d+\): ")
_ROUTINE = re.compile(
    r"^[DI] [\d:.]+ executorch:|^[VDI]/ExecuTorch|^[A-Z| ]*LAYER:|^\[Vulkan Loader\] (?!ERROR)|XDG_RUNTIME_DIR"
)
_SILENT = "It logged nothing; a build with EXECUTORCH_ENABLE_LOGGING=ON would say why."
_ADVICE = {
    "Missing operator": (
        "The runner may be older than the ExecuTorch that exported the model, or be built with only some kernels."
    ),
    "Qnn": (
        "On a phone, QNN needs libQnnHtp.so, libQnnSystem.so, and the chip's libQnnHtpV*Stub.so and "
        "libQnnHtpV*Skel.so. Put them in one folder there, and pass env.LD_LIBRARY_PATH=THAT_FOLDER."
    ),
}
_SIGNALLED, _LAST_SIGNAL = 128, 64  # a shell reports a killed process as 128 plus the signal
_SIGHUP, _SIGKILL, _SIGPIPE = 1, 9, 13  # on every system that a runner runs on
_LOST_CONNECTION = (_SIGNALLED + _SIGHUP, _SIGNALLED + _SIGPIPE)
_OUT_OF_MEMORY = _SIGNALLED + _SIGKILL
_NO_MEMORY = re.compile(r"bad_alloc|VK_ERROR_OUT_OF_(HOST|DEVICE)_MEMORY")
_LONGEST_REFUSAL = 600  # characters
_LAST_LINES, _LONGEST_LINE = 4, 300  # of the runner's own log, for a message
# The runner logs these before it loads the method.
_BEFORE_LOADING = re.compile(r"Resetting threadpool|Model file .* is loaded|Using method")
# Android ends the log of every abort with a crash dump. Most of its lines are registers and the outer frames.
_OF_A_DUMP = re.compile(r"^F/(DEBUG|libc) *\(|^pid: \d+,")
_WORTH_KEEPING = re.compile(r"\): +(signal \d|Cause:|Abort message:|#0[0-2] pc )")


@dataclass(frozen=True)
class Exit:
    status: int  # as a shell gives it
    signal: str = ""  # as the runner's own machine names it, since Linux and macOS number signals differently

    def __str__(self) -> str:
        return f"was killed by SIG{self.signal}" if self.signal else f"exited with status {self.status}"


def is_signal(status: int) -> bool:
    return _SIGNALLED < status <= _SIGNALLED + _LAST_SIGNAL


def notable_lines(log: str) -> list[str]:
    lines = [line.strip() for line in log.splitlines() if not _ROUTINE.search(line)]
    return [line for line in lines if not _OF_A_DUMP.search(line) or _WORTH_KEEPING.search(line)]


def vulkan_device(log: str) -> str | None:
    """The device that a desktop Vulkan loader names under VK_LOADER_DEBUG=layer. The runner never does."""
    found = re.search(r'Using "(.+)" with driver', log)
    return found[1] if found else None


def stops_before_loading(log: str, *, is_whole: bool) -> bool:
    """logcat is a ring buffer, which drops its oldest lines. So a line is missing only if an earlier one is there."""
    went_on = LOADED in log or CALL_DONE in log or "Iteration " in log
    return not went_on and (is_whole or _BEFORE_LOADING.search(log) is not None)


def load_failure(end: Exit, log: str) -> UnavailableError:
    if missing := re.search(r"Backend (\S+) is not registered", log):
        return UnavailableError(f"The runner was built without {missing[1]}. Build one with it: {BUILD_GUIDE}")
    if missing := re.search(r"Backend (\S+) is not available", log):
        return UnavailableError(
            f"The runner has {missing[1]}, but finds no device for it. Install the device's driver."
        )
    advice = next((f". {advice}" for sign, advice in _ADVICE.items() if sign in log), "")
    failure = UnavailableError(f"The runner could not load the model: it {end}. {_excerpt(log)}{advice}")
    return _lack(end, log) or failure


def call_failure(end: Exit, log: str) -> WorkbenchError:
    """Why a process that had loaded the model wrote no outputs. An UnavailableError never becomes a finding."""
    if re.search(r"Could not (prepare|load) inputs|Failed to open output file", log):
        return UnavailableError(f"The runner could not read its inputs or write its outputs. {_excerpt(log)}")
    if lack := _lack(end, log):
        return lack
    if refusal := re.search(r"Execution of method \S+ failed with status \w+", log):
        # The runtime returned an error, and the abort is only the runner's reaction. The first lines say why.
        reasons = [_PREFIX.sub("", line) for line in notable_lines(log[: refusal.start()].rpartition("\n")[0])]
        return Refused(" | ".join([refusal[0], *reasons])[:_LONGEST_REFUSAL])
    if is_signal(end.status) and end.status not in _LOST_CONNECTION:
        return Crashed(f"The runner {end}. {_excerpt(log)}".strip())
    return UnavailableError(f"The runner {end} without writing its outputs. {_excerpt(log)}".strip())


def _lack(end: Exit, log: str) -> UnavailableError | None:
    """The Vulkan runtime throws when memory or a feature is lacking, and nothing catches that, so the runner aborts."""
    if end.status == _OUT_OF_MEMORY or _NO_MEMORY.search(log):
        return UnavailableError(f"The runner {end}, most likely for lack of memory. Try a smaller size.")
    if lacking := re.search(r"Shader (\S+) not compatible with device\.(?:.* feature: (\w+))?", log):
        feature = f" ({lacking[2]})" if lacking[2] else ""
        advice = "Keep that operator on the CPU with blocklist=."
        if lacking[2] == "VK_KHR_8bit_storage":  # Boolean tensors are stored in 8 bits.
            advice += " If it has Boolean tensors, compile_options={'skip_bool_tensors': True} does that."
        return UnavailableError(f"The device lacks a feature{feature} that the shader {lacking[1]} needs. {advice}")
    return None


def _excerpt(log: str) -> str:
    """The runner's own last words, which say why, and then the heart of a crash dump, which says where."""
    lines = notable_lines(log)
    if not re.search(r"executorch:|/ExecuTorch", log) and not lines:
        return _SILENT
    own, dump = ([line for line in lines if bool(_OF_A_DUMP.search(line)) == side] for side in (False, True))
    kept = [*own[-_LAST_LINES:], *dump]
    return " | ".join(dict.fromkeys(_PREFIX.sub("", line).strip()[:_LONGEST_LINE] for line in kept))
