"""A .pte that runs through the user's `executor_runner`.

A runner with `--server_mode` stays alive between calls, and executes once for each line on its input. An older one
cannot: there, call k of a process is a new process with `--num_executions=k`, all k on the latest inputs.
"""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from workbench.backends.executorch.remote import logs
from workbench.backends.executorch.remote.launch import Launch, ticks
from workbench.backends.executorch.remote.shell import Shell
from workbench.backends.executorch.remote.tensor_files import Layout, from_bytes, to_bytes
from workbench.backends.executorch.remote.transports import Adb
from workbench.results.errors import Hung, InputError, UnavailableError, WorkbenchError

# The runner numbers its files over all inputs and outputs, so None holds the place of one that is no tensor.
Signature = Sequence[Layout | None]

_LOAD_SECONDS = 120  # at least; a phone's driver can take a minute to compile shaders
_WRITE_SECONDS = 5  # an output file whose size has stood still this long is finished
_KEPT_LINES = 40


class RunnerProgram:
    def __init__(
        self,
        shell: Shell,
        executable: str,
        runner_flags: frozenset[str],
        env: Mapping[str, str],
        inputs: Signature,
        outputs: Signature,
        timeout: float,
    ) -> None:
        self._shell = shell
        self._executable = executable
        self._runner_flags = runner_flags
        self._env = env
        self._inputs, self._outputs = (
            {index: layout for index, layout in enumerate(side) if layout} for side in (inputs, outputs)
        )
        self._input_count = len(inputs)
        self._timeout = timeout
        self._serves = "server_mode" in runner_flags
        self.starts_anew = not self._serves  # Each call is a process of its own, so no state can pass between them.
        self._sizes = {index: math.prod(shape) * dtype.itemsize for index, (shape, dtype, _) in self._outputs.items()}
        self._flags: list[str] = []
        self._pushed: dict[int, bytes] = {}
        self._launch: Launch | None = None
        self._calls = 0  # in the current process
        self._logs_loading = False
        self._load_seconds = 0.0
        self._facts: dict[str, str] = {}
        self._lines: list[str] = []

    def load(self, pte: Path, method: str, threads: int | None, data: Path | None) -> None:
        """Copy the model, and load it once without executing: a failure to load must never pass for a crash."""
        self._shell.write("model.pte", pte)
        for index in set(range(self._input_count)) - self._inputs.keys():
            self._shell.write(f"in-{index}.bin", b"")
        optional = {"print_output": "none", "method_name": method}
        self._flags = ["--model_path=../model.pte"]
        if data:
            self._shell.write("model.ptd", data)
            self._flags.append("--data_path=../model.ptd")
        if threads:
            self._flags.append(f"--cpu_threads={threads}")
        self._flags += [f"--{name}={value}" for name, value in optional.items() if name in self._runner_flags]
        idle = ["--server_mode", "--output_file=out"] if self._serves else ["--num_executions=0"]
        env = {"VK_LOADER_DEBUG": "layer", **self._env}
        started = time.monotonic()
        seconds = max(self._timeout, _LOAD_SECONDS)
        self._launch = Launch(self._shell, self._executable, [*self._flags, *idle], env)
        status = self._launch.wait(seconds)
        self._load_seconds = time.monotonic() - started
        log = self._launch.log()
        end = self._launch.exit(status or 0)
        self.relaunch()
        self._logs_loading = logs.LOADED in log
        if status is None:
            raise UnavailableError(f"The runner did not load the model within {seconds:g} s.")
        if status and not self._logs_loading:
            raise logs.load_failure(end, log)
        if device := logs.vulkan_device(log):
            self._facts["Vulkan device used"] = device
        if not self._serves:
            self._facts["Repeated calls"] = (
                "this runner has no --server_mode, so call k is a new process that executes the same inputs k times; "
                "state that leaks from one input to another cannot show"
            )

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        try:
            self._push(inputs)
            launch, seconds = self._execute()
            self._await_outputs(launch, seconds)
            outputs = [self._pull(launch, index) for index in self._outputs]
        except WorkbenchError:
            with contextlib.suppress(UnavailableError):  # the first error says more than the lost connection does
                self.relaunch()
            raise
        except BaseException:
            self.close()
            raise
        return outputs

    def relaunch(self) -> None:
        self._calls = 0
        self._stop()

    def close(self) -> None:
        self._shell.close()
        if self._launch:
            self._launch.abandon()
            self._launch = None

    def facts(self) -> dict[str, str]:
        with contextlib.suppress(UnavailableError):
            self._keep_log()
        if not self._lines:
            return dict(self._facts)
        title = "logcat" if isinstance(self._shell.transport, Adb) else "Runner's log"
        return {**self._facts, title: "\n".join(self._lines)}

    def _push(self, inputs: Sequence[torch.Tensor]) -> None:
        given = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in inputs]
        wanted = [f"{dtype}{list(shape)}" for shape, dtype, _ in self._inputs.values()]
        if given != wanted:
            raise InputError(f"The .pte takes ({', '.join(wanted)}), but the inputs are ({', '.join(given)}).")
        for tensor, (index, (_, _, order)) in zip(inputs, self._inputs.items(), strict=True):
            content = to_bytes(tensor, order)
            if self._pushed.get(index) != content:
                self._shell.write(f"in-{index}.bin", content)
                self._pushed[index] = content

    def _execute(self) -> tuple[Launch, float]:
        """Start one call. Returns its process and the time that it is allowed."""
        self._calls += 1
        seconds = self._timeout * (1 if self._serves else self._calls)
        if self._serves and self._launch:
            if self._launch.run("rm -f out-*.bin && echo removed") != "removed":
                raise UnavailableError(f"Old outputs cannot be removed from {self._shell.folder}. Pass folder=DIR.")
        else:
            self._stop()
            files = ",".join(f"../in-{index}.bin" for index in range(self._input_count))
            mode = "--server_mode" if self._serves else f"--num_executions={self._calls}"
            flags = [*self._flags, f"--inputs={files}", "--output_file=out", mode]
            self._launch = Launch(self._shell, self._executable, flags, self._env)
            seconds += 2 * self._load_seconds
        if self._serves:
            self._launch.send_line()
        return self._launch, seconds

    def _await_outputs(self, launch: Launch, seconds: float) -> None:
        # Outputs are written in order, so the call is over when all have their size. That needs no log.
        question = f"grep -c '{logs.CALL_DONE}' log; wc -c out-*.bin"
        sizes: dict[int, int] = {}
        changed = 0.0
        for elapsed in ticks(seconds):
            status = launch.status()
            answer = launch.run(f"{{ {question}; }} 2>/dev/null")
            latest = {int(index): int(size) for size, index in re.findall(r"(\d+) out-(\d+)\.bin", answer)}
            if latest != sizes:
                sizes, changed = latest, elapsed
            if sizes == self._sizes:
                return
            done = re.match(r"(\d+)$", answer, re.MULTILINE)
            if (done and int(done[1]) >= self._calls) or (
                sizes and (status == 0 or elapsed - changed > _WRITE_SECONDS)
            ):
                break
            if status is not None:
                explain = logs.load_failure if self._has_not_loaded(launch) else logs.call_failure
                raise explain(launch.exit(status), launch.log())
        else:
            if not sizes:
                if self._has_not_loaded(launch):
                    raise UnavailableError(f"The runner did not load the model again within {seconds:.0f} s.")
                raise Hung(f"The runner did not finish a call within {self._timeout:g} s.")
        raise self._wrong_sizes(sizes)

    def _has_not_loaded(self, launch: Launch) -> bool:
        has_worked = self._serves and self._calls > 1
        return self._logs_loading and not has_worked and launch.has_not_loaded()

    def _pull(self, launch: Launch, index: int) -> torch.Tensor:
        content = self._shell.read(f"{launch.folder}/out-{index}.bin")
        if len(content) != self._sizes[index]:
            raise self._wrong_sizes({**self._sizes, index: len(content)})
        return from_bytes(content, *self._outputs[index])

    def _wrong_sizes(self, sizes: Mapping[int, int]) -> UnavailableError:
        written = [sizes[index] for index in sorted(sizes)]
        return UnavailableError(
            f"The runner wrote outputs of {written} bytes, but the .pte declares {list(self._sizes.values())}. "
            "Export the model with static shapes, and check that the disk has room."
        )

    def _keep_log(self) -> None:
        if self._launch:
            self._lines = list(dict.fromkeys([*self._lines, *logs.notable_lines(self._launch.log())]))[-_KEPT_LINES:]

    def _stop(self) -> None:
        if self._launch:
            self._keep_log()
            self._launch.stop()
            self._launch = None
