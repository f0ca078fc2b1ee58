"""Loads a transformers model from safetensors, without running any code that came with it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from workbench.cases import hub
from workbench.readers.checks import require
from workbench.results.errors import InputError

ATTENTIONS = ("sdpa", "eager")


class Normalisation(NamedTuple):
    """What a model's image processor applies to values from 0 to 1. The defaults are transformers' own."""

    mean: Sequence[float] = (0.5,)
    std: Sequence[float] = (0.5,)
    notes: Sequence[str] = ()


def load_transformer(source: str, attention: str | None, pick: Callable[[Any], Any] = lambda model: model) -> Any:
    """The part that `pick` chooses, in float32 and eval mode."""
    config, _ = hub.read_config(source)
    if not isinstance(kind := config.get("model_type"), str):
        raise InputError(f"{source} is neither a transformers nor a diffusers model. Load it yourself in FILE.py:FUNC.")
    require("transformers.modeling_utils", source)
    transformers = require("transformers", source)
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"This transformers does not know the model type {kind!r} of {source}, and code that comes with a model is "
            "never run. Run `pip install --upgrade transformers`, or load it yourself in FILE.py:FUNC."
        )
    weights = hub.weight_files(source)
    with hub.loading(source), _no_progress_bars(transformers):
        named = getattr(transformers, (config.get("architectures") or ["AutoModel"])[0], None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        model_class: Any = named if is_model else transformers.AutoModel
        model, info = model_class.from_pretrained(
            weights.paths[0].parent,
            variant=weights.variant,
            # Only the two plain attentions: a configuration may name a kernel to download and run.
            attn_implementation=attention or ("sdpa" if getattr(named, "_supports_sdpa", False) else "eager"),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    part = pick(model)
    # transformers fills in missing weights at random, and only logs it.
    prefix = next(name for name, module in model.named_modules() if module is part)
    if missing := sorted(key for key in info["missing_keys"] if key.startswith(prefix)):
        raise InputError(f"{source} lacks {len(missing)} weights, such as {missing[0]}. Save or download it again.")
    if getattr(part, "is_quantized", False):
        raise InputError(
            f"{source} is a quantized checkpoint, which has no float32 form. Give the model that it was made from, or "
            "load it yourself in FILE.py:FUNC."
        )
    return part.float().eval()


def normalisation(source: str) -> Normalisation:
    path = hub.find_optional_file(source, "preprocessor_config.json", "processor_config.json")
    if path is None:
        note = "No preprocessor_config.json was found, so images are normalised with a mean and deviation of 0.5."
        return Normalisation(notes=[note])
    processor = hub.read_json(path)
    if path.name == "processor_config.json":
        processor = processor.get("image_processor", {})
    if processor.get("do_normalize") is False:
        return Normalisation([0.0], [1.0])

    def numbers(key: str) -> list[float]:
        given = 0.5 if processor.get(key) is None else processor[key]
        try:
            return [float(value) for value in (given if isinstance(given, list) else [given])] or [0.5]
        except (TypeError, ValueError):
            raise InputError(f"{key}={given!r:.60} in the processor of {source} is not numbers. Correct it.") from None

    return Normalisation(numbers("image_mean"), numbers("image_std"))


@contextmanager
def _no_progress_bars(transformers: Any) -> Iterator[None]:
    logging = transformers.utils.logging
    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()
