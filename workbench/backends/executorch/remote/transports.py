"""The ways to reach a POSIX shell: on this machine, over ssh, and over adb."""

from __future__ import annotations

import inspect
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping

from workbench.results.errors import InputError, UnavailableError

_LISTING_SECONDS = 60  # the first adb command starts its server
COPY_SECONDS = 1800  # a model of some gigabytes over USB 2


def last_lines(text: str, count: int = 2) -> str:
    return " ".join([line.strip() for line in text.splitlines() if line.strip()][-count:])


class Transport:
    """This machine, and the base of the others."""

    name = "this machine"

    def __init__(self, *, folder: str = "") -> None:
        self.folder = folder  # where the scratch folder is made; empty for the machine's temporary folder

    def connect(self) -> None:
        """Raise UnavailableError for anything that can be seen to be wrong before a command is sent."""

    def prefix(self) -> list[str]:
        """The command that runs its next argument in a shell, passing all three streams on unchanged."""
        return ["sh", "-c"]

    def command(self, script: str) -> list[str]:
        return [*self.prefix(), f"sh -c {shlex.quote(script)}"]  # a login shell need not be a POSIX one

    def refusal(self, stderr: str) -> UnavailableError:
        return UnavailableError(
            f"No scratch folder could be made on {self.name}: {last_lines(stderr)}. Pass folder=DIR."
        )

    def loss(self, stderr: str) -> UnavailableError:
        return UnavailableError(f"The shell that drives the runner ended early. {last_lines(stderr)}".strip())


class Ssh(Transport):
    def __init__(
        self, *, host: str = "", port: str = "", identity: str = "", config: str = "", folder: str = ""
    ) -> None:
        super().__init__(folder=folder)
        if not host:
            raise InputError("via=ssh needs host=NAME or host=USER@NAME.")
        if host.startswith(("-", "<")) or len(host.split()) != 1:  # "<" begins a redacted name
            raise InputError(f"host={host!r} is not a host name. Pass host=NAME or host=USER@NAME.")
        if port and not (port.isdecimal() and 0 < int(port) < 65536):
            raise InputError(f"port={port!r} must be a number from 1 to 65535.")
        self.name = host
        self.host = host
        self.port = port
        self.identity = _existing("identity", identity)
        self.config = _existing("config", config)

    def connect(self) -> None:
        if not shutil.which("ssh"):
            raise UnavailableError("via=ssh needs the ssh command. Install OpenSSH's client (openssh-client).")

    def prefix(self) -> list[str]:
        # Nobody is there to answer a prompt, and a dead link must be noticed before the runner's time is up.
        words = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=5"]
        for flag, value in (("-p", self.port), ("-i", self.identity), ("-F", self.config)):
            if value:
                words += [flag, value]
        return [*words, "--", self.host]

    def refusal(self, stderr: str) -> UnavailableError:
        if "mktemp" in stderr:
            return super().refusal(stderr)
        if "Host key verification failed" in stderr:
            advice = "Connect once with ssh yourself, to check and accept the host's key."
        elif "Permission denied" in stderr:
            advice = "Passwords cannot be typed here: pass identity=KEYFILE, or add your key to ssh-agent."
        else:
            advice = "Check host= and port=, and that sshd runs there."
        return UnavailableError(f"ssh cannot reach {self.host}: {last_lines(stderr, 1).rstrip('.')}. {advice}")

    def loss(self, stderr: str) -> UnavailableError:
        # This message can end up in a report, so it must not name the host.
        reason = last_lines(stderr, 1).rstrip(".").replace(self.host.rpartition("@")[2], "the host") or "no answer"
        return UnavailableError(f"The ssh connection was lost ({reason}). Reconnect, and run again.")


class Adb(Transport):
    name = "the Android device"

    def __init__(self, *, serial: str = "", folder: str = "/data/local/tmp") -> None:
        super().__init__(folder=folder)
        self.serial = serial
        self._connected = ""  # every later command names it, so that a second phone plugged in changes nothing

    def connect(self) -> None:
        if not shutil.which("adb"):
            raise UnavailableError("via=adb needs the adb command on PATH. Install Android's platform tools (adb).")
        listing = self._run(["adb", "devices"], _LISTING_SECONDS)
        if listing.returncode:
            raise UnavailableError(f"`adb devices` failed: {last_lines(listing.stderr)}")
        states = dict(line.strip().split("\t", 1) for line in listing.stdout.splitlines() if "\t" in line.strip())
        serial = self.serial or os.environ.get("ANDROID_SERIAL", "")
        attached = ", ".join(states)
        if not states:
            raise UnavailableError("adb sees no device. Plug the phone in and turn on USB debugging.")
        if serial and serial not in states:
            raise UnavailableError(f"adb sees no device {serial}, only {attached}. Pass one of those as serial=.")
        if not serial and len(states) > 1:
            raise UnavailableError(f"adb sees {len(states)} devices: {attached}. Choose one with serial=.")
        serial = serial or attached
        if (state := states[serial].partition(" (")[0].partition(";")[0]) != "device":
            advice = {
                "unauthorized": "Unlock it and accept the USB debugging prompt.",
                "no permissions": "Add a udev rule for it, and join the plugdev group.",
                "offline": "Plug it in again, or run `adb reconnect offline`.",
            }.get(state, "Wait until Android has started.")
            raise UnavailableError(f"adb lists the device {serial} as {state}. {advice}")
        self._connected = serial

    def adb(self) -> list[str]:
        serial = self._connected or self.serial
        return ["adb", "-s", serial] if serial else ["adb"]

    def prefix(self) -> list[str]:
        return [*self.adb(), "shell", "-T"]

    def copy(self, direction: str, source: str, target: str) -> None:
        """`direction` is "push" or "pull"."""
        copied = self._run([*self.adb(), direction, source, target], COPY_SECONDS)
        if copied.returncode:
            raise self.loss(copied.stdout + copied.stderr)

    def refusal(self, stderr: str) -> UnavailableError:
        return super().refusal(stderr) if "mktemp" in stderr else self.loss(stderr)

    def loss(self, stderr: str) -> UnavailableError:
        if "No space left" in stderr:
            return UnavailableError(f"The Android device has no room in {self.folder}. Free some, or pass folder=DIR.")
        reason = f" ({last_lines(stderr, 1)})" if stderr.strip() else ""
        return UnavailableError(
            f"The connection to the Android device was lost{reason}. Check the cable, and run again."
        )

    def _run(self, command: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=seconds
            )
        except subprocess.TimeoutExpired as error:
            raise UnavailableError(f"adb gave no answer in {seconds} s. Try `adb kill-server`.") from error


def choose_transport(via: str | None, options: Mapping[str, object]) -> Transport:
    kinds: dict[str | None, type[Transport]] = {None: Transport, "ssh": Ssh, "adb": Adb}
    if via not in kinds:
        raise InputError(f"via={via!r} is not known. Use via=adb or via=ssh, or leave it out for this machine.")
    given = {name: str(value) for name, value in options.items() if value is not None}  # a SPEC's digits come as ints
    known = inspect.signature(kinds[via]).parameters
    if unknown := sorted(given.keys() - known):
        where = f"via={via}" if via else "a runner on this machine (no via=)"
        raise InputError(f"{unknown[0]}= is not an option of {where}, which takes: {', '.join(known)}.")
    return kinds[via](**given)


def _existing(option: str, path: str) -> str:
    if path and not os.path.isfile(os.path.expanduser(path)):
        raise InputError(f"{option}={path} is not a file.")
    return path and os.path.abspath(os.path.expanduser(path))
