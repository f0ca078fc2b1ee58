"""The keys of a SPEC that decide which model runs, as a rerun takes them over to another backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from workbench.backends.spec import Spec, is_harmless, parse_literal, parse_spec, split_spec
from workbench.cases.quantize import SCHEMES
from workbench.results.errors import InputError, NotTrusted
from workbench.results.investigation import Investigation, opened, select
from workbench.results.records import Quantization

_OF_A_QUANTIZATION = ("quantize", "group_size", "scale_dtype")
_OWN_FILE = ("file", "export")


def carried_settings(
    found: Investigation, label: str, backends: Sequence[str], options: Mapping[str, object]
) -> dict[str, object]:
    """The dtype and quantization that `label` had, unless the new call names its own. Raises if they cannot be kept."""
    if any(split_spec(text)[0] == "recorded" for text in backends):
        return {}
    named = {*options, *(key for text in backends for key in keys_of(text))}
    live = found._live.specs.get(label) if found._live else None
    was = dict(live.options) if live else keys_of(opened(found).spec_of(label))
    carried = {}
    if "dtype" in was and named.isdisjoint(("dtype", "quantize")):
        carried["dtype"] = was["dtype"]
    if "method" in was and was.keys().isdisjoint(_OWN_FILE) and "method" not in named:  # The case is that method.
        carried["method"] = was["method"]
    if not named.isdisjoint(("quantize", *_OWN_FILE)):
        return carried

    own_file = {key: was[key] for key in _OWN_FILE if key in was}
    is_quantized_file = own_file and select(found, Quantization, backend=label) and "quantize" not in was
    if is_quantized_file:
        if not live:
            key = next(iter(own_file))
            raise NotTrusted(
                f"This result is of a quantized file. Pass it as {key}=, or {key}=none for the float model."
            )
        return carried | own_file
    if "quantize" not in was:
        return carried
    quantize = was["quantize"]
    is_function = not isinstance(quantize, str) or ".py" in quantize
    if not live and not is_harmless(f"cpu,quantize={quantize}"):
        raise NotTrusted(f"A saved quantizer is not run unasked. Add quantize={quantize} to the SPEC if you trust it.")
    if quantize not in SCHEMES and not is_function:
        before = live or Spec(split_spec(label)[0])
        for text in backends:
            _check_same_quantizer(str(quantize), before, parse_spec(text, options))
    return carried | {key: was[key] for key in _OF_A_QUANTIZATION if key in was and key not in named}


def keys_of(text: str) -> dict[str, object]:
    """Without looking at any file or backend, since the text may be a stranger's."""
    pairs = (pair.partition("=") for pair in split_spec(text)[1:])
    return {key.strip(): parse_literal(value.strip()) for key, _, value in pairs}


def _check_same_quantizer(name: str, before: Spec, now: Spec) -> None:
    """Each engine means its own quantizer by a name such as int8."""
    old, new = (getattr(kind(**given), "quantizers", {}).get(name) for kind, given in (before.backend(), now.backend()))
    if new is None or new != old:
        its_own = f"quantize={name} for that backend's own quantizer, or " if new else ""
        raise InputError(
            f"This result is of the model as {before.name} quantizes it, and {now.name} cannot make the same one. Add "
            f"{its_own}quantize=none for the float model to the SPEC."
        )
