"""The user's `executor_runner`, on this machine or another."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from workbench.backends.executorch.remote import logs, machine, transports
from workbench.backends.executorch.remote.launch import Launch
from workbench.backends.executorch.remote.program import RunnerProgram, Signature
from workbench.backends.executorch.remote.shell import Shell, quote_path
from workbench.backends.executorch.remote.standalone import Standalone
from workbench.results.errors import InputError, UnavailableError

_HELP_SECONDS = 30
# Flags of the runners of Qualcomm, MediaTek and Samsung.
_OF_VENDORS_RUNNERS = frozenset({"input_list_path", "iteration", "output_path"})
# In the words of glibc's loader, and of Android's.
_MISSING_LIBRARY = re.compile(r'error while loading shared libraries: ([^:\s]+)|library "([^"]+)" not found')


class Runner:
    """Constructing one only checks its options.

    With `via`, a `runner` that is a file here is copied over; any other is taken as a path on the other machine.
    `options` are the transport's: `serial` for adb; `host`, `port`, `identity` and `config` for ssh; `folder` for all.
    """

    def __init__(
        self,
        runner: str,
        via: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        threads: int | None = None,
        **options: object,
    ) -> None:
        self._threads = threads
        self._transport = transports.choose_transport(via, options)
        self._env = {name: str(value) for name, value in (env or {}).items()}
        for name in self._env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InputError(f"{name!r} cannot be the name of a variable: use letters, digits and underscores.")
        runner = str(runner)
        if not runner or "\n" in runner:
            raise InputError(f"runner={runner!r} is not a path. Pass the path of your executor_runner.")
        here = os.path.expanduser(runner)
        if via is None and not os.path.isfile(here):
            here = shutil.which(here) or ""
            if not here:
                raise InputError(f"runner={runner} is not a file. To build an executor_runner, see {logs.BUILD_GUIDE}")
        if via is None and not os.access(here, os.X_OK):
            raise InputError(f"runner={runner} is not executable. Run chmod +x on it.")
        self._path = os.path.abspath(here) if os.path.isfile(here) else runner
        self._copied = via is not None and os.path.isfile(here)

    def describe(self) -> dict[str, str]:
        with contextlib.closing(Shell(self._transport)) as shell:
            if not self._copied:
                self._locate(shell)
            if isinstance(self._transport, transports.Adb):
                return machine.describe_phone(shell)
            return machine.describe_computer(shell, self._env)

    def open(
        self,
        pte: Path,
        inputs: Signature,
        outputs: Signature,
        *,
        timeout: float,
        method: str = "forward",
        is_first_method: bool = True,
        data: Path | None = None,
    ) -> RunnerProgram:
        """Copy everything once and check that the model loads. `timeout` is in seconds, for each call."""
        if not any(outputs):
            raise InputError(f"{pte.name} has no tensor outputs, so there is nothing to judge.")
        with contextlib.ExitStack() as on_failure:
            shell = on_failure.enter_context(contextlib.closing(Shell(self._transport)))
            executable = self._copy(shell) if self._copied else self._locate(shell)
            flags = self._flags_of(shell, executable)
            if not is_first_method and "method_name" not in flags:
                raise UnavailableError(
                    f"{self._path} has no --method_name, so it would run the file's first method in place of {method}. "
                    "Build it from ExecuTorch 1.3 or later, or export that method alone."
                )
            if data and "data_path" not in flags:
                raise UnavailableError(
                    f"{self._path} has no --data_path, for a .ptd. Build it from a newer ExecuTorch."
                )
            if self._threads and "cpu_threads" not in flags:
                raise UnavailableError(f"{self._path} has no --cpu_threads flag. Leave out threads=.")
            program = RunnerProgram(shell, executable, flags, self._env, inputs, outputs, timeout)
            on_failure.callback(program.close)
            program.load(pte, method, self._threads, data)
            on_failure.pop_all()
        return program

    @property
    def standalone(self) -> Standalone:
        return Standalone(self._transport, self._path, self._copied, self._threads)

    def _copy(self, shell: Shell) -> str:
        shell.write("runner", Path(self._path))
        shell.run("chmod 700 runner")
        return f"{shell.folder}/runner"

    def _locate(self, shell: Shell) -> str:
        word = quote_path(self._path)
        path = shell.run(f'(cd "$home"; if [ -f {word} ]; then printf %s {word}; else command -v {word}; fi)')
        if not path:
            raise UnavailableError(f"runner={self._path} is a file neither here nor on {self._transport.name}.")
        return posixpath.join(shell.home, path)

    def _flags_of(self, shell: Shell, executable: str) -> frozenset[str]:
        launch = Launch(shell, executable, ["--help"], self._env)
        try:
            launch.wait(_HELP_SECONDS)
            text = launch.run("head -n 2000 log")
            launch.stop()
        finally:
            launch.abandon()
        flags = frozenset(re.findall(r"^ *-(\w+) \(", text, re.MULTILINE))
        if library := _MISSING_LIBRARY.search(text):
            raise UnavailableError(
                f"{self._path} needs {library[1] or library[2]}, which {self._transport.name} does not find. Only the "
                "runner's own file is ever copied. Put the library there, and pass env.LD_LIBRARY_PATH=ITS_FOLDER."
            )
        if flags & _OF_VENDORS_RUNNERS and "inputs" not in flags:
            raise UnavailableError(
                f"{self._path} is a vendor's own runner, whose flags and files differ from executor_runner's. Build "
                f"ExecuTorch's executor_runner with that vendor's backend turned on: {logs.BUILD_GUIDE}"
            )
        if "model_path" not in flags:
            raise UnavailableError(
                f"{self._path} is no executor_runner for {self._transport.name} ({shell.run('uname -m')}): "
                f"{transports.last_lines(text)[:300] or 'it printed nothing for --help'}. Build it for that machine."
            )
        if missing := sorted({"inputs", "output_file", "num_executions"} - flags):
            raise UnavailableError(f"{self._path} has no --{missing[0]} flag. Build it from a newer ExecuTorch.")
        return flags
