"""Makes the samples of a file that decodes. Every backend is then fed the same tokens and the same cache."""

from __future__ import annotations

import dataclasses

from workbench.cases.case import Prebuilt
from workbench.cases.file_decoding import CacheLoop
from workbench.execution.reference.plain_paths import plain_runners
from workbench.execution.sessions.target import Target
from workbench.execution.user_files.calls import own_copy
from workbench.results.errors import InputError, UnavailableError


def with_decoding_steps(case: Prebuilt, steps: int, backend: Target) -> Prebuilt:
    """The case's one sample is the prefill. Raises InputError if the file's plainest path cannot go on from it."""
    loop, samples = CacheLoop.of(case.file), list(case.inputs)
    with backend:
        plain = next(iter(plain_runners(case.file, backend)), None) if backend.executes else None
        if plain is None:
            raise InputError("decode needs a CPU path that runs the file. Pass each step's inputs with --input.")
        file, _ = own_copy(case.path, backend)
        try:
            outputs = plain.run(file.path, samples[0])
            for _step in range(steps):
                samples.append(loop.next_inputs(samples[-1], outputs))
                outputs = plain.run(file.path, samples[-1])
        except UnavailableError as error:
            raise InputError(
                f"{case.path.name} does not take step {len(samples) - 1} of decoding ({str(error).rstrip('. ')}). "
                "Use fewer steps, or pass each step's inputs with --input."
            ) from None
    note = (
        f"Sample 0 is the prefill, and sample k decodes step k of {steps}. Its token and its cache come from the step "
        f"before, on {plain.title}."
    )
    return dataclasses.replace(case, inputs=samples, notes=(*case.notes, note), decode=steps)
