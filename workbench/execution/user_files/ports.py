"""Matches a file's inputs and outputs with a case's, or says how they differ. Nothing here runs a model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from workbench.formats.protocol import ModelFile, Port
from workbench.results.errors import InputError
from workbench.results.words import count

_MOST_LISTED = 6  # tensors in one sentence


@dataclass(frozen=True)
class Given:
    """A tensor that the model takes or gives."""

    name: str
    dtype: str  # empty when it is not known
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def match_inputs(file: ModelFile, given: Sequence[Given], unused: Collection[int] = ()) -> tuple[int, ...]:
    """For each input of the file, which of those given it gets. An exporter may drop those that are `unused`."""
    pairs = _paired(file.inputs, given)
    if len(file.inputs) != len(given):
        needed = [index for index in range(len(given)) if index not in unused]
        if len(pairs) < len(file.inputs) == len(needed):
            pairs = {port: needed[at] for port, at in _paired(file.inputs, [given[i] for i in needed]).items()}
        if len(pairs) < len(file.inputs) or not set(needed) <= set(pairs.values()):
            raise InputError(
                f"{file.path.name} takes {_listed(file.inputs, 'input')}, but the case gives "
                f"{_listed(given, 'tensor')}. Give the case the inputs that the file was exported with."
            )
    return tuple(pairs[index] for index in range(len(file.inputs)))


def check_inputs(file: ModelFile, order: Sequence[int], given: Sequence[Given], where: str) -> None:
    """`where` names the sample."""
    for index, (port, tensor) in enumerate(zip(file.inputs, (given[at] for at in order), strict=True)):
        if port.dtype != tensor.dtype:
            advice = "Convert the case's inputs, or for the whole model pass dtype="
        elif port.takes(tensor.shape):
            continue
        elif port.bounded and len(tensor.shape) == len(port.shape or ()):
            advice = "That is out of its bounds. Use a smaller input, or export with a larger bound"
        else:
            advice = "Use inputs of its shape, or export it with dynamic shapes"
        raise InputError(
            f"{file.path.name} takes {port.name or tensor.name or f'input {index}'} as {port}, but {where} gives "
            f"{tensor}. {advice}."
        )


def match_outputs(file: ModelFile, given: Sequence[Given]) -> dict[int, int]:
    """For each output of the model that the file has, which of the file's it is.

    One side may have more than the other only if all of the other's are found there by name.
    """
    pairs = _paired(file.outputs, given)
    if len(pairs) < min(len(file.outputs), len(given)) or not pairs:
        raise InputError(
            f"{file.path.name} gives {_listed(file.outputs, 'output')}, but the model gives "
            f"{_listed(given, 'tensor')}. Make the case's model return what was exported."
        )
    return dict(sorted((own, port) for port, own in pairs.items()))


def check_outputs(
    file: ModelFile, pairs: Mapping[int, int], samples: Sequence[Sequence[Given]], documented: Mapping[str, str]
) -> None:
    """`documented` are the dtypes that the engine gives in place of others.

    A shape that is right for some samples only is left for the runs to judge: that is how a baked-in size looks.
    """
    for own, at in pairs.items():
        port = file.outputs[at]
        tensors = [sample[own] for sample in samples]
        first = tensors[0]
        # ONNX's exporters leave the example's sizes on an output that nobody marked as dynamic, and no runtime minds.
        is_stale = file.is_dynamic and port.name and not port.is_dynamic and len(port.shape or ()) == len(first.shape)
        is_typed = not first.dtype or port.dtype in (first.dtype, documented.get(first.dtype), "", "undefined")
        if not is_typed or not (is_stale or any(port.takes(tensor.shape) for tensor in tensors)):
            raise InputError(
                f"{file.path.name} gives {port.name or f'output {at}'} as {port}, but the model gives {first}. "
                "Check that the file was exported from this model."
            )


def _paired(ports: Sequence[Port], given: Sequence[Given]) -> dict[int, int]:
    """Positions of ports, and of their tensors: by name, and then in order if as many are left of both."""
    positions = {tensor.name: index for index, tensor in enumerate(given) if tensor.name and not tensor.name.isdigit()}
    pairs = {index: positions[port.name] for index, port in enumerate(ports) if port.name in positions}
    if len(ports) == len(given):
        left = [index for index in range(len(given)) if index not in pairs.values()]
        pairs |= dict(zip([index for index in range(len(ports)) if index not in pairs], left, strict=False))
    return pairs


def _listed(tensors: Sequence[Port] | Sequence[Given], noun: str) -> str:
    items = [f"{each.name} {each}" if each.name and not each.name.isdigit() else str(each) for each in tensors]
    if len(items) > _MOST_LISTED:
        items[_MOST_LISTED:] = ["..."]
    return f"{count(len(tensors), noun)} ({', '.join(items)})" if items else count(0, noun)
