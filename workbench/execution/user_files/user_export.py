"""The user's own export: it is called in a worker, on their model and on pieces of it."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import tempfile
import traceback
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import cloudpickle

from workbench.backends.files import ExportFunction
from workbench.cases.paths import split_source
from workbench.execution.packing.pickling import pack
from workbench.execution.sessions.job import Job, not_a_finding
from workbench.formats.choices import Choices
from workbench.formats.protocol import FileFormat, ModelFile
from workbench.formats.registry import copy_file, file_in, read_file
from workbench.numerics.formats import dtype_name
from workbench.results.errors import InputError, UnavailableError
from workbench.worker.engine import EngineCommands
from workbench.worker.process import WorkerProcess
from workbench.worker.protocol.blobs import Blobs
from workbench.worker.protocol.forms import FileForm, GraphForm
from workbench.worker.protocol.messages import command
from workbench.worker.user_code.file_backups import KeptFiles
from workbench.worker.user_code.function_source import function_source
from workbench.worker.user_code.user_export import ExportForm, PrintedFunction

_IGNORES_ITS_MODEL = "Your export does not export the model that it is given, so it cannot be tried on a part."


class UserExport:
    """Its files last for one investigation only, since the function can read anything.

    A target shares it with its variants.
    """

    def __init__(self, given: str | ExportFunction, file_format: FileFormat, blobs: Blobs, choices: Choices) -> None:
        self.given = given
        self.choices = Choices(choices.method)  # The weights of what it makes are those beside it.
        self.format = file_format
        self.blobs = blobs
        self.name = Path(given).name if isinstance(given, str) else f"{given}()"
        self.key = uuid.uuid4().hex  # keeps its builds apart from all others
        self._form: ExportForm = given if isinstance(given, str) else _packed(given.function, blobs)
        self._files: dict[tuple[str, str | None], ModelFile] = {}
        self._whole: dict[str, int] = {}  # the digests of the whole models' files, and how many operators each has
        self.kept = KeptFiles(blobs.folder)
        self._names: dict[str, Sequence[str]] = {}  # of each whole job's inputs
        self._ignores_its_model = False

    def whole(
        self, job: Job, names: Sequence[str], worker: Callable[[], WorkerProcess], python: str | None
    ) -> ModelFile:
        """The file for a stage of the user's model. Raises InputError, with their traceback, if the function fails."""
        self._names[job.key] = names
        if (job.key, python) not in self._files:
            original, file = self._export(job, worker(), python)
            self._files[job.key, python] = file
            for path in (original, *(original.parent / name for name in file.data)):
                self.kept.keep(path)  # If it is new, it stays, and no piece of the model may take its place.
            self._whole[file.digest()] = job.size
        return self._files[job.key, python]

    def part(self, job: Job, worker: Callable[[], WorkerProcess], python: str | None) -> ModelFile:
        """The file for whatever a probe runs. Raises UnavailableError if the function does not give one that fits."""
        if self._ignores_its_model and job.key not in self._names:
            raise UnavailableError(_IGNORES_ITS_MODEL)
        try:
            file = self._files.get((job.key, python)) or self._export(job, worker(), python)[1]
        except InputError as error:
            raise UnavailableError(f"Your export does not take that ({str(error).splitlines()[-1]}).") from None
        if job.key not in self._names and self._whole.get(file.digest(), 0) > job.size:
            self._ignores_its_model = True
            raise UnavailableError(_IGNORES_ITS_MODEL)
        takes = len(file.inputs) == len(job.built_on) and all(
            port.dtype == dtype_name(tensor.dtype) and port.takes(tuple(tensor.shape))
            for port, tensor in zip(file.inputs, job.built_on, strict=False)
        )
        if not takes or (isinstance(job.model, GraphForm) and len(file.outputs) != len(job.model.graph["outputs"])):
            raise UnavailableError("Your export gives a file with other inputs or outputs than the part that it got.")
        self._files[job.key, python] = file
        return file

    def source(self, worker: Callable[[], WorkerProcess]) -> str:
        """As `function_source` prints it."""
        try:
            if isinstance(self.given, ExportFunction):
                return function_source(self.given.function)
            with not_a_finding("it cannot be printed"):
                return worker().ask(command(EngineCommands.export_source, self.given))
        except UnavailableError as error:
            raise UnavailableError(f"Your export cannot be written into a script: {str(error).rstrip('.')}.") from None

    def _export(self, job: Job, worker: WorkerProcess, python: str | None) -> tuple[Path, ModelFile]:
        """Where the function left the file, and our copy of it. Every file that it overwrote is put back."""
        with self.kept.restoring():
            try:
                return self._call(job, worker, python)
            finally:
                if not worker.usable:  # After a stop it is still at work, and may yet write.
                    worker.close()

    def _call(self, job: Job, worker: WorkerProcess, python: str | None) -> tuple[Path, ModelFile]:
        assert not isinstance(job.model, FileForm)
        form = (
            PrintedFunction(self.source(lambda: worker)) if python and not isinstance(self._form, str) else self._form
        )
        folder = Path(tempfile.mkdtemp(dir=self.blobs.folder))
        copy = file_in(folder, self.format)
        names = self._names.get(job.key, ())
        with not_a_finding(f"Your export {self.name} did not finish"):
            made = worker.ask(command(EngineCommands.export, form, job.model, names, job.built_on, str(copy)))
        if made.error:
            frames = "".join(traceback.format_list([(*frame, None) for frame in made.frames]))
            raise InputError(
                f"Your export {self.name} failed.\nTraceback (most recent call last):\n{frames}{made.error}"
            )
        try:
            file = read_file(Path(made.path), self.format, self.choices)
            return file.path, copy_file(file, copy)
        except InputError as error:
            raise InputError(f"Your export {self.name} returned no usable {self.format.suffix} file. {error}") from None


def export_digest(given: str | ExportFunction) -> str:
    """It changes when the function does, or any code of the user's that it calls."""
    if isinstance(given, str):
        path, name = split_source(given)
        text = b"".join([name.encode(), *_with_its_imports(path, path.parent, set())])
    else:
        try:
            text = function_source(given.function).encode()
        except UnavailableError:
            text = cloudpickle.dumps(given.function)
    return hashlib.sha256(text).hexdigest()


def _packed(function: Callable[..., object], blobs: Blobs) -> ExportForm:
    home = getattr(getattr(function, "func", function), "__module__", None)  # `func` is that of a functools.partial
    try:
        return pack(function, blobs, [home] if home else [])
    except InputError as error:
        reason = str(error).partition("(")[2].rpartition(")")[0]
        raise InputError(
            f"The export function cannot be copied to a worker process ({reason}). Make what it needs inside it."
        ) from None


def _with_its_imports(path: Path, folder: Path, seen: set[Path]) -> list[bytes]:
    """The text of a file, and of the modules in `folder` that it imports, at any depth."""
    if path in seen or not path.is_file():
        return []
    seen.add(path)
    texts = [path.read_bytes()]
    names: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError):  # The worker reports that, with its line.
        for node in ast.walk(ast.parse(texts[0])):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
                names.update(filter(None, (module.partition(".")[0] for module in modules)))
    for name in sorted(names):
        for file in (folder / f"{name}.py", *sorted((folder / name).rglob("*.py"))):
            texts += _with_its_imports(file, folder, seen)
    return texts
