"""One process of the runner. Each has a new folder, so no file of an earlier process can be taken for its own."""

from __future__ import annotations

import contextlib
import secrets
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence

from workbench.backends.executorch.remote import logs
from workbench.backends.executorch.remote.shell import Connection, Shell
from workbench.backends.executorch.remote.transports import Adb


class Launch:
    def __init__(self, shell: Shell, executable: str, flags: Sequence[str], env: Mapping[str, str]) -> None:
        self._shell = shell
        self.folder = f"launch{secrets.token_hex(4)}"
        exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in env.items())
        command = shlex.join([executable, *flags])
        # setsid, where there is one, lets a wrapper script be killed together with its children.
        inner = f"exec >log 2>&1; echo $$ >pid; setsid=$(command -v setsid); {exports}exec $setsid {command}"
        # The status goes to a file because a transport's own exit status cannot tell a crash from a lost connection.
        script = f"ulimit -c 0; sh -c {shlex.quote(inner)} 2>/dev/null; echo $? >status\n"
        shell.run(f"mkdir {self.folder}")
        self._on_android = isinstance(shell.transport, Adb)
        self._began = shell.run("date +%s") if self._on_android else ""  # by the phone's own clock
        shell.write(f"{self.folder}/start.sh", script.encode())
        self._connection = Connection(
            shell.transport, f"cd {shlex.quote(f'{shell.folder}/{self.folder}')} && sh start.sh"
        )

    def run(self, command: str) -> str:
        return self._shell.run(f"(cd {self.folder} && {{ {command}; }})")

    def send_line(self) -> None:
        with contextlib.suppress(OSError):  # if it has died, its status says how
            self._connection.input.write(b"\n")
            self._connection.input.flush()

    def status(self) -> int | None:
        """As a shell gives it: 128 plus the signal for a killed process. None while it runs."""
        disconnected = self._connection.process.poll() is not None  # asked first: a status is written before the end
        status = self.run("cat status 2>/dev/null")
        if status.isdecimal():
            return int(status)
        if disconnected:
            raise self._shell.transport.loss(self._connection.close())
        return None

    def exit(self, status: int) -> logs.Exit:
        name = self.run(f"kill -l {status} 2>/dev/null") if logs.is_signal(status) else ""
        return logs.Exit(status, name.upper() if name[:1].isalpha() else "")

    def has_not_loaded(self) -> bool:
        """For a build that is known to log when it has."""
        return logs.stops_before_loading(self.log(), is_whole=not self._on_android)

    def wait(self, seconds: float) -> int | None:
        """End its input and wait for its status. None if it is still running after that long."""
        self._connection.input.close()
        for _ in ticks(seconds):
            if (status := self.status()) is not None:
                return status
        return None

    def log(self) -> str:
        text = self.run("tail -n 1000 log")
        if self._on_android and (pid := self.run("cat pid")).isdecimal():
            # Android builds log to logcat only. Other apps' lines are none of a bug report's business, and one of them
            # may have had this process id before.
            logcat = f"logcat -d -v brief -T {self._began}.000"
            text += "\n" + self.run(f"{logcat} --pid={pid} | tail -n 1000")
            crashes = self.run(f"{logcat} -b crash | tail -n 1000")
            if (start := crashes.rfind(f"pid: {pid},")) >= 0:
                text += "\n" + crashes[start:].partition("*** ***")[0]
        return "\n".join(line for line in text.splitlines() if line.strip() and not line.startswith("--------- "))

    def stop(self) -> None:
        self._shell.run(f"halt {self.folder}")
        self._connection.close()
        self._shell.run(f"rm -rf {self.folder}")

    def abandon(self) -> None:
        """Let go of the connection, once the shell has been closed and has killed the process."""
        self._connection.process.kill()
        self._connection.close()


def ticks(seconds: float) -> Iterator[float]:
    """The time so far, at growing intervals, and once more when `seconds` have passed."""
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        yield elapsed
        time.sleep(min(0.002 + elapsed / 20, 0.25))
    yield elapsed
