"""The plainest way to run a .pte through a runner. It is printed into reproducers, for any transport.

`RunnerProgram` also tells a crash from a lost connection and keeps the runner alive, which is too much for a script.
"""

from __future__ import annotations

import atexit
import itertools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from workbench.backends.executorch.remote.shell import quote_path
from workbench.backends.executorch.remote.tensor_files import Layout, from_bytes, to_bytes
from workbench.backends.executorch.remote.transports import Adb, Ssh, Transport
from workbench.backends.executorch.remote.variables import given_variables
from workbench.backends.protocol import Program


@dataclass(frozen=True)
class Standalone:
    transport: Transport
    path: str
    copied: bool  # from this machine to the other
    threads: int | None = None

    def load(self, pte: bytes, method: str, takes: Sequence[Layout | None], gives: Sequence[Layout | None]) -> Program:
        folder = self._make_folder()
        self._put(pte, f"{folder}/model.pte")
        runner = self._install(folder)
        # A runner from before 1.3 has no such flag.
        chosen = [] if method == "forward" else [f"--method_name={method}"]
        self._execute(runner, folder, [*chosen, "--num_executions=0"])
        calls = itertools.count(1)

        def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
            tensors = iter(inputs)
            for i, layout in enumerate(takes):
                self._put(to_bytes(next(tensors), layout[2]) if layout else b"", f"{folder}/in-{i}.bin")
            names = ",".join(f"in-{i}.bin" for i in range(len(takes)))
            # The runner keeps only its last outputs, so call k is a process that executes k times.
            self._execute(
                runner, folder, [*chosen, f"--inputs={names}", "--output_file=out", f"--num_executions={next(calls)}"]
            )
            return [from_bytes(self._get(f"{folder}/out-{i}.bin"), *layout) for i, layout in enumerate(gives) if layout]

        return run

    def _make_folder(self) -> str:
        if self._is_local:
            return tempfile.mkdtemp()
        if self._serial:
            os.environ.setdefault("ANDROID_SERIAL", self._serial)
        # This shell removes the scratch folder once this process has gone, however it goes.
        words = self._command(self._keeper)
        keeper = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert keeper.stdin and keeper.stdout
        atexit.register(keeper.stdin.close)
        return next(line for line in keeper.stdout if b"BEGIN:" in line).partition(b"BEGIN:")[2].decode().strip()

    def _install(self, folder: str) -> str:
        if self._is_local:
            return os.environ.get("EXECUTOR_RUNNER", os.path.expanduser(self.path))
        if self.copied:
            runner = f"{folder}/runner"
            self._put(Path(os.environ.get("EXECUTOR_RUNNER", os.path.expanduser(self.path))).read_bytes(), runner)
            self._shell(f"chmod 700 {shlex.quote(runner)}")
            return runner
        word = quote_path(os.environ.get("EXECUTOR_RUNNER", self.path))
        return self._shell(f"if [ -f {word} ]; then realpath {word}; else command -v {word}; fi").decode().strip()

    def _execute(self, runner: str, folder: str, flags: list[str]) -> None:
        words = [runner, "--model_path=model.pte", *flags]
        if self.threads:
            words.append(self._threads_flag)
        if self._is_local:
            subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        else:
            given = [f"{name}={value}" for name, value in given_variables().items()]
            start = shlex.join(["env", *given, *words]) + " >/dev/null & echo $! >pid"
            self._shell(f"cd {shlex.quote(folder)} || exit; rm -f out-*; {start}; wait $!; s=$?; rm pid; exit $s")

    def _put(self, data: bytes, path: str) -> None:
        if self._is_local:
            Path(path).write_bytes(data)
        elif self._is_adb:
            with tempfile.TemporaryDirectory() as here:
                Path(here, "file").write_bytes(data)
                subprocess.run(["adb", "push", f"{here}/file", path], stdout=subprocess.DEVNULL, check=True)
        else:
            self._shell(f"cat >{shlex.quote(path)}", data)

    def _get(self, path: str) -> bytes:
        if self._is_local:
            return Path(path).read_bytes()
        if self._is_adb:
            with tempfile.TemporaryDirectory() as here:
                subprocess.run(["adb", "pull", path, f"{here}/file"], stdout=subprocess.DEVNULL, check=True)
                return Path(here, "file").read_bytes()
        else:
            return self._shell(f"cat {shlex.quote(path)}")

    def _shell(self, script: str, data: bytes = b"") -> bytes:
        done = subprocess.run(self._command(script), input=data, stdout=subprocess.PIPE, check=True)
        return done.stdout.partition(b"BEGIN:")[2]

    def _command(self, script: str) -> list[str]:
        # Login scripts may print first, so the script marks where its own output begins.
        quoted = "sh -c " + shlex.quote("printf BEGIN:; " + script)
        if self._is_adb:
            return ["adb", "shell", "-T", quoted]
        return [*self._ssh[:-1], os.environ.get("RUNNER_HOST", self._ssh[-1]), quoted]

    @property
    def _threads_flag(self) -> str:
        return f"--cpu_threads={self.threads}"

    @property
    def _is_local(self) -> bool:
        return not isinstance(self.transport, Adb | Ssh)

    @property
    def _is_adb(self) -> bool:
        return isinstance(self.transport, Adb)

    @property
    def _serial(self) -> str:
        return self.transport.serial if isinstance(self.transport, Adb) else ""

    @property
    def _ssh(self) -> list[str]:
        return self.transport.prefix()

    @property
    def _keeper(self) -> str:
        parent = quote_path(self.transport.folder) if self.transport.folder else '"${TMPDIR:-/tmp}"'
        return (
            f'd=$(mktemp -d {parent}/repro.XXXXXXXX) || exit; trap "" HUP; echo "$d"; read -r _; '
            '{ kill -9 $(cat "$d/pid"); } 2>/dev/null; rm -rf "$d"'
        )
