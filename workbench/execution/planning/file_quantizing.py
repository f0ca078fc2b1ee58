"""Quantizes a case as the users of an engine do whose quantizer takes a file: export it, and quantize that."""

from __future__ import annotations

import copy
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from workbench.backends.protocol import FileQuantizer
from workbench.backends.recipes.printer import print_recipe
from workbench.backends.spec import parse_spec
from workbench.cases.case import Case, Sample, samples_of, stages_of
from workbench.execution.packing.pickling import pack
from workbench.execution.plan.setup import Setup
from workbench.execution.planning.quantizing import check_calibrates_in_float32, quantizer_for, shapes_to_take
from workbench.execution.sessions.job import not_a_finding
from workbench.execution.sessions.target import Target
from workbench.execution.user_files.ports import Given, match_inputs
from workbench.formats.registry import read_file
from workbench.graph.flat import named_tensors
from workbench.numerics.formats import dtype_name
from workbench.results.errors import InputError
from workbench.worker.process import RaisedInWorker
from workbench.worker.protocol.messages import command
from workbench.worker.serve import Server


def with_a_quantized_file(case: Case, setup: Setup) -> Setup:
    """The setup of a backend that runs the quantizer's file, as if that were its `file=`.

    It is the same setup unless `quantize=` names such a quantizer, and one file can stand for the case.
    """
    target = setup.target
    quantizer = quantizer_for(target.spec, target.backend)
    stages = list(stages_of(case.model).values())
    if not isinstance(quantizer, FileQuantizer) or target.runs_users_file or len(stages) > 1:
        return setup
    check_calibrates_in_float32(target.spec)
    setup.progress("exporting the float model")
    float_file = Path(tempfile.mkdtemp(dir=target.blobs.folder), "float.onnx")
    samples, shapes = samples_of(case.inputs), shapes_to_take(case, setup.held_out)
    modules = {type(part).__module__ for part in stages[0].modules()}
    with _worker(target) as call:
        if not call(functools.partial(_export, stages[0], samples, shapes, float_file), modules):
            return setup
    setup = dataclasses.replace(setup, float_file=float_file)
    path = quantized_file(setup, quantizer, case)
    if not read_file(path).quantized_operator:
        raise InputError("The quantizer finds nothing to quantize in this model. Leave out quantize.")
    setup.notes.facts["quantized by"] = quantizer.file_title
    on_the_file = target.with_late_env({})
    on_the_file.spec = target.spec.changed({"file": str(path)}, {})
    on_the_file.on_close = []
    target.on_close.append(on_the_file.close)
    return dataclasses.replace(setup, target=on_the_file)


def file_lines_of(quantizer: FileQuantizer) -> str:
    return print_recipe(quantizer.quantize_file, "quantize")


def quantized_file(setup: Setup, quantizer: FileQuantizer, case: Case) -> Path:
    """What the quantizer's printed lines make of the setup's float file, calibrated on the case's samples."""
    assert setup.float_file
    setup.progress("quantizing the model")
    file = read_file(setup.float_file)
    feeds = []
    for args, kwargs in samples_of(case.inputs):
        tensors = list(named_tensors({**{str(index): value for index, value in enumerate(args)}, **kwargs}))
        order = match_inputs(file, [Given(name, dtype_name(x.dtype), tuple(x.shape)) for name, x in tensors])
        feeds.append({port.name: tensors[at][1].detach().cpu() for port, at in zip(file.inputs, order, strict=True)})
    path = Path(tempfile.mkdtemp(dir=setup.target.blobs.folder), "int8.onnx")
    with _worker(setup.target) as call:
        call(functools.partial(_quantize, file_lines_of(quantizer), setup.float_file, path, feeds), set())
    return path


@contextmanager
def _worker(target: Target) -> Iterator[Callable[[Callable[[], object], set[str]], object]]:
    """Calibration runs on the CPU, whichever provider or browser is to run the result."""
    on_cpu = Target(parse_spec("onnxruntime"), target.blobs, target.clock, target.libraries, target.torch_settings)
    with on_cpu.start() as worker, not_a_finding("The model cannot be quantized"):
        try:
            yield lambda work, modules: worker.ask(command(Server.call, pack(work, target.blobs, modules)))
        except RaisedInWorker as error:
            raise InputError(
                f"The model cannot be quantized for {target.spec.name} ({error}). It must export with torch.export on "
                "every sample. To quantize it another way, pass quantize=FILE.py:FUNC."
            ) from None


def _export(model: nn.Module, samples: Sequence[Sample], dynamic_shapes: object, path: Path) -> bool:
    """Worker. False for a model that keeps state, which an ONNX file cannot."""
    used, (args, kwargs) = copy.deepcopy((model, samples[0]))
    with torch.no_grad():
        used(*args, **kwargs)
    after = dict(used.named_buffers())
    if not all(torch.equal(start, after[name]) for name, start in model.named_buffers()):
        return False
    shapes = torch.export.AdditionalInputs()
    for sample in samples:
        shapes.add(*sample)
    program = torch.export.export(model, *samples[0], dynamic_shapes=dynamic_shapes or shapes)
    torch.onnx.export(program, f=path, verbose=False)
    return True


def _quantize(lines: str, float_file: Path, path: Path, feeds: Sequence[Mapping[str, torch.Tensor]]) -> None:
    """Worker."""
    scope: dict[str, Callable[..., None]] = {}
    exec(compile(lines, "<recipe>", "exec"), scope)  # Our own lines, printed a moment ago.
    scope["quantize"](float_file, path, [{name: x.contiguous().numpy() for name, x in feed.items()} for feed in feeds])
