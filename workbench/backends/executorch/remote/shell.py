"""One long-lived shell on the runner's machine, working in a scratch folder of its own.

The shell itself kills our processes and removes the folder when its input ends. So the machine is left clean however
we go: by `close`, by SIGKILL, or by a pulled cable. For that to work, no command sent to it may block.
"""

from __future__ import annotations

import contextlib
import io
import secrets
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from workbench.backends.executorch.remote.transports import COPY_SECONDS, Adb, Transport
from workbench.results.errors import UnavailableError

# `halt DIR` kills the process that was launched in DIR, with its children, unless it has ended.
_SCRIPT = (
    'home=$PWD; scratch=$(mktemp -d {parent}/workbench.XXXXXXXX) && cd "$scratch" || exit; scratch=$PWD; '
    'halt() {{ [ -s "$1/status" ] || {{ read -r p <"$1/pid" && '
    '{{ kill -s KILL -- "-$p" || kill -s KILL "$p"; }}; }} 2>/dev/null; }}; '
    """trap 'trap "" HUP INT TERM PIPE; for d in launch*; do halt "$d"; done; cd /; """
    """rm -rf "$scratch" || {{ sleep 1; rm -rf "$scratch"; }}' EXIT; """
    "trap exit HUP INT TERM PIPE; "
    'while IFS= read -r line; do eval "$line"; done'
)
_COMMAND_SECONDS = 60
_CLOSE_SECONDS = 10
_WINDOWS_LINE_ENDS = (
    "The other machine's answers arrive with Windows line ends, as they do through adb.exe. In WSL, use Linux's own "
    "adb: attach the phone with usbipd, or point ADB_SERVER_SOCKET at an adb server that runs on Windows."
)


class Connection:
    """A script running at the far end of a transport."""

    def __init__(self, transport: Transport, script: str) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
        # In a session of its own, so that it outlives a signal to our process group long enough to clean up.
        self.process = subprocess.Popen(
            transport.command(script),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self.input, self.output = self.process.stdin, self.process.stdout

    def close(self) -> str:
        """End the script's input, wait for it, and return what it and the transport wrote to stderr."""
        if self._errors.closed:
            return ""
        for stream in (self.input, self.output):
            with contextlib.suppress(OSError):
                stream.close()
        try:
            self.process.wait(_CLOSE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        with self._errors:
            self._errors.seek(0)
            return self._errors.read().decode(errors="replace")


class Shell:
    def __init__(self, transport: Transport) -> None:
        transport.connect()
        self.transport = transport
        self._marker = secrets.token_hex(8)
        self._explain = transport.refusal
        parent = quote_path(transport.folder) if transport.folder else '"${TMPDIR:-/tmp}"'
        self._connection = Connection(transport, _SCRIPT.format(parent=parent))
        self.run(":")  # swallows whatever the login scripts print
        self.folder, self.home = self.run('printf "%s\\n%s" "$scratch" "$home"').split("\n")
        self._explain = transport.loss

    def run(self, command: str) -> str:
        """What one line of shell prints, on either stream."""
        with self._exchange(_COMMAND_SECONDS):
            self._send(f"{{ {command}; }} </dev/null 2>&1")
            return self._reply().decode(errors="replace").strip()

    def write(self, name: str, content: bytes | Path) -> None:
        """Store bytes, or a copy of a local file, under this name in the scratch folder."""
        if isinstance(self.transport, Adb):
            with tempfile.TemporaryDirectory() as staging:
                source = content if isinstance(content, Path) else Path(staging, "content")
                if isinstance(content, bytes):
                    source.write_bytes(content)
                self.transport.copy("push", str(source.resolve()), f"{self.folder}/{name}")
            return
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        stream: IO[bytes] = content.open("rb") if isinstance(content, Path) else io.BytesIO(content)
        with stream, self._exchange(COPY_SECONDS):
            # On failure the shell must exit, or it would read the rest of the file as commands.
            self._send(f"{f'head -c {size}' if size else 'true'} >{shlex.quote(name)} || exit")
            shutil.copyfileobj(stream, self._connection.input)
            self._reply()

    def read(self, name: str) -> bytes:
        if isinstance(self.transport, Adb):
            with tempfile.TemporaryDirectory() as staging:
                self.transport.copy("pull", f"{self.folder}/{name}", str(Path(staging, "content")))
                return Path(staging, "content").read_bytes()
        with self._exchange(COPY_SECONDS):
            self._send(f"cat {shlex.quote(name)} || exit")
            return self._reply()

    def close(self) -> None:
        self._connection.close()

    def _send(self, command: str) -> None:
        self._connection.input.write(f"{command}; printf '\\n%s\\n' {self._marker}\n".encode())

    def _reply(self) -> bytes:
        self._connection.input.flush()
        lines = []
        end = f"{self._marker}\n".encode()
        while (line := self._connection.output.readline()) != end:
            if not line:
                raise EOFError
            if line == end.replace(b"\n", b"\r\n"):
                raise UnavailableError(_WINDOWS_LINE_ENDS)
            lines.append(line)
        return b"".join(lines)[:-1]

    @contextlib.contextmanager
    def _exchange(self, seconds: float) -> Iterator[None]:
        if self._connection.input.closed:
            raise self._explain("")
        watchdog = threading.Timer(seconds, self._connection.process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            yield
        except (OSError, EOFError):
            raise self._explain(self._connection.close()) from None
        except BaseException:
            self.close()  # half an exchange is in the pipes, so nothing more can be said
            raise
        finally:
            watchdog.cancel()


def quote_path(path: str) -> str:
    """A path on the other machine as one shell word, where a leading ~/ still means the home there."""
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)
