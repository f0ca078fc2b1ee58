"""The two public calls."""

from collections.abc import Sequence
from pathlib import Path

from workbench.formats.pte.audit import hazards, precision
from workbench.formats.pte.audit.container import open_pte
from workbench.formats.pte.audit.declared import Signature
from workbench.formats.pte.audit.methods import read_methods, read_signatures
from workbench.formats.pte.audit.releases import parse_release
from workbench.formats.pte.audit.result import Audit
from workbench.results.errors import InputError


def audit(path: str | Path, *, release: str | None = None) -> Audit:
    """Say where each operator of a `.pte` runs, in which dtype, and which known faults the file is open to.

    Args:
        release: That of the ExecuTorch runtime which will load the file. A fault that it has fixed is no hazard. The
            file does not say, and the app's runtime need not be the one installed here, so by default none is assumed.
    """
    runtime = None if release is None else parse_release(release)
    with open_pte(Path(path)) as pte:
        methods = read_methods(pte)
        found = hazards.find(methods)
        fixed = [hazard for hazard in found if runtime and hazards.is_fixed(hazard, runtime)]
        cleared = dict.fromkeys(f"{hazard.kind} does not apply to {runtime}. {hazard.releases}" for hazard in fixed)
        return Audit(
            name=Path(path).name,
            size=pte.size,
            methods=methods,
            precision=precision.judge(methods),
            hazards=tuple(hazard for hazard in found if hazard not in fixed),
            notes=(*cleared, *hazards.notes(methods)),
            release=None if runtime is None else str(runtime),
        )


def read_signature(path: str | Path, *, method: str | None = None) -> Signature:
    """Return the inputs, outputs and delegates of `method`: by default `forward`, or else the only method."""
    with open_pte(Path(path)) as pte:
        return pick_signature(read_signatures(pte), Path(path), method)


def pick_signature(declared: Sequence[Signature], path: Path, method: str | None = None) -> Signature:
    signatures = {signature.method: signature for signature in declared}
    names = [name for name, signature in signatures.items() if signature.computes] or list(signatures)
    if method is None and "forward" not in signatures and len(names) > 1:
        raise InputError(
            f"{path.name} has the methods {', '.join(names)}, and none named forward. Name one, as in "
            f"executorch,method={names[0]}."
        )
    if method is None:
        method = "forward" if "forward" in signatures else names[0]
    if method not in signatures:
        raise InputError(f"{path.name} has no method named {method}. Pass method= one of: {', '.join(names)}.")
    return signatures[method]


def first_method(path: Path) -> str:
    """The name of the method that a runner executes when it is not told which."""
    with open_pte(path) as pte:
        return read_signatures(pte)[0].method
