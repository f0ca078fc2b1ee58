"""The sizes that a user's file leaves dynamic, as far as it says so."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.execution.plan.call import StageCall
from workbench.execution.user_files.conversions import as_wired
from workbench.formats.protocol import Port
from workbench.formats.registry import read_file
from workbench.graph.ir import Tensors
from workbench.graph.sizes import Size, Sizes
from workbench.worker.protocol.forms import FileForm

Ports = Sequence[Port | None]  # for each input of the model; None for one that the file does not take


def ports_of(call: StageCall) -> Ports:
    """Empty unless the call runs a file."""
    if not isinstance(form := call.job.model, FileForm):
        return ()
    file = as_wired(read_file(Path(form.path)), form.wiring)
    ports = dict(zip(form.wiring.inputs or range(len(file.inputs)), file.inputs, strict=True))
    return [ports.get(index) for index in range(len(call.job.inputs))]


def takes(ports: Ports, inputs: Tensors) -> bool:
    return all(port is None or port.takes(tuple(tensor.shape)) for port, tensor in zip(ports, inputs, strict=False))


def sizes_of(ports: Ports, samples: Sequence[Tensors]) -> Sizes:
    """A file names its dynamic sizes and gives no bounds, or else it has only each input's largest shape.

    In that case a size is known to vary only if some sample is below that, and only down to the smallest sample.
    """
    names: dict[object, str] = {}
    sizes = []
    for index, port in enumerate(ports):
        own = []
        shape = port.shape if port else None
        for dim, declared in enumerate(shape or ()):
            lengths = tuple(inputs[index].shape[dim] for inputs in samples)
            if isinstance(declared, str):
                is_name = re.fullmatch(r"[A-Za-z]\w{0,30}", declared, re.ASCII)
                name = declared if is_name else names.setdefault(lengths, f"n{len(names) or ''}")
                own.append(Size(dim, name, low=1, hint="AUTO"))
            elif port and port.bounded and min(lengths) < declared:
                name = names.setdefault((lengths, declared), f"n{len(names) or ''}")
                own.append(Size(dim, name, min(lengths), declared, hint="AUTO"))
        sizes.append(tuple(own))
    return tuple(sizes) if any(sizes) else ()


def within(sizes: Sizes, ports: Ports) -> Sizes:
    """With no upper bound above the file's."""
    highs: dict[str, int] = {}
    for own, port in zip(sizes, ports, strict=False):
        if not (port and port.bounded and port.shape):
            continue
        for size in own:
            most = (int(port.shape[size.dim]) - size.offset) // size.scale
            highs[size.name] = min(most, size.high or most, highs.get(size.name, most))
    return tuple(tuple(dataclasses.replace(s, high=highs.get(s.name, s.high)) for s in own) for own in sizes)
