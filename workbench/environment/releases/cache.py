"""The environments on disk: where each is, whether it is whole, and who uses it.

An environment is built in a folder of another name, and renamed once its engine has run, so a folder under the final
name is always whole. One lock covers building, starting to use and removing it. Each process that uses it also holds a
lock of its own until it ends, which the system releases however it ends.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import filelock
import platformdirs

from workbench.environment.host import require_posix
from workbench.environment.releases.resolving import Release
from workbench.results.errors import UnavailableError

FOLDER_VARIABLE = "WORKBENCH_RELEASES"
_CONTENTS = "workbench-release.json"
_LOCKS = ".locks"
_UNFINISHED = ".unfinished"
_POLL_SECONDS = 0.1
_PROCESS = uuid.uuid4().hex[:8]  # machines and containers that share the folder may use the same process ids
_held: dict[Path, filelock.BaseFileLock] = {}


def root() -> Path:
    default = platformdirs.user_cache_path("numerics-workbench") / "releases"
    return Path(os.environ.get(FOLDER_VARIABLE) or default).expanduser().absolute()


@dataclass(frozen=True)
class Contents:
    package: str  # the engine's
    release: str
    packages: Mapping[str, str]  # the version of each


@dataclass(frozen=True)
class CachedEnvironment:
    folder: Path

    @classmethod
    def of(cls, release: Release) -> CachedEnvironment:
        """Where that release's environment is, or will be."""
        require_posix()
        # A virtual environment works only as long as the interpreter that it links to.
        identity = json.dumps([release.requirements, os.path.realpath(sys.executable), sys.version])
        return cls(root() / f"{release.package}-{release.version}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}")

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def is_whole(self) -> bool:
        return (self.folder / _CONTENTS).is_file() and self.python.exists()

    @property
    def contents(self) -> Contents:
        return Contents(**json.loads((self.folder / _CONTENTS).read_text(encoding="utf-8")))

    @property
    def last_used(self) -> datetime:
        return datetime.fromtimestamp((self.folder / _CONTENTS).stat().st_mtime)

    def size(self) -> int:
        """In bytes. uv links files from its own cache where it can, so environments share much of this."""
        return sum(os.lstat(Path(top, name)).st_size for top, _, names in os.walk(self.folder) for name in names)

    @contextlib.contextmanager
    def locked(self, waiting: Callable[[], None]) -> Iterator[None]:
        """`waiting` is called again and again while another process has the lock, and may raise."""
        lock = filelock.FileLock(self._locks / "lock")
        while not _try(lock, _POLL_SECONDS):
            waiting()
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def draft(self) -> Iterator[CachedEnvironment]:
        """With the lock held: a place to build in, which is removed unless `adopt` takes it.

        Its name is new each time, since the installer of a process that was killed may still be writing to an old one.
        """
        self._discard()
        try:
            yield CachedEnvironment(self._unfinished / uuid.uuid4().hex)
        finally:
            shutil.rmtree(self._unfinished, ignore_errors=True)

    def adopt(self, draft: CachedEnvironment, contents: Contents) -> None:
        (draft.folder / _CONTENTS).write_text(json.dumps(vars(contents)), encoding="utf-8")
        draft.folder.rename(self.folder)

    def hold(self) -> None:
        """With the lock held: keep it from being removed for as long as this process lives."""
        path = self._locks / f"{os.getpid()}-{_PROCESS}.user"
        if path not in _held:
            _held[path] = filelock.FileLock(path, thread_local=False)
            _held[path].acquire()
        (self.folder / _CONTENTS).touch()

    def users(self) -> list[str]:
        """With the lock held: the ids of the living processes that have used it."""
        found = []
        for path in sorted(self._locks.glob("*.user")):
            if _try(lock := filelock.FileLock(path), 0):
                lock.release()
                path.unlink(missing_ok=True)
            else:
                found.append(path.name.partition("-")[0])
        return found

    def remove(self) -> None:
        def refuse() -> None:
            raise UnavailableError(f"{self.folder.name} is being built. Wait for that to end, or stop it.")

        with self.locked(refuse):
            if users := self.users():
                raise UnavailableError(
                    f"{self.folder.name} is in use by process {', '.join(users)}, and is kept. "
                    "Let that end, or restart its notebook's kernel."
                )
            self._discard()

    def _discard(self) -> None:
        """It loses its name first, so that a removal that is cut short leaves nothing that looks whole."""
        if self.folder.exists():
            self._unfinished.mkdir(parents=True, exist_ok=True)
            self.folder.rename(self._unfinished / uuid.uuid4().hex)
        shutil.rmtree(self._unfinished, ignore_errors=True)

    @property
    def _locks(self) -> Path:
        return self.folder.parent / _LOCKS / self.folder.name

    @property
    def _unfinished(self) -> Path:
        return self.folder.parent / _UNFINISHED / self.folder.name


def environments() -> list[CachedEnvironment]:
    """Those that were built to the end."""
    return [CachedEnvironment(file.parent) for file in sorted(root().glob(f"*/{_CONTENTS}"))]


def remove_unfinished() -> None:
    """What killed installs left behind. One that is still being built stays."""
    for leftover in root().glob(f"{_UNFINISHED}/*"):
        with contextlib.suppress(BlockingIOError), CachedEnvironment(root() / leftover.name).locked(_give_up):
            shutil.rmtree(leftover, ignore_errors=True)


def _give_up() -> None:
    raise BlockingIOError


def _try(lock: filelock.BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return False
    return True
