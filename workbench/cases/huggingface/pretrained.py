"""Loads a transformers model from safetensors, without running any code that came with it."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from workbench.cases.huggingface import hub
from workbench.readers.checks import one_of, require
from workbench.results.errors import InputError

ATTENTIONS = ("sdpa", "eager")
# Checkpoints often lack these, and no output that is judged depends on them: the pooler of a model that has no head,
# and the vector that masks sound in training.
_UNUSED = re.compile(r"^pooler\.|masked_spec_embed$")


class Normalisation(NamedTuple):
    """What a model's image processor applies to values from 0 to 1. The defaults are transformers' own."""

    mean: Sequence[float] = (0.5,)
    std: Sequence[float] = (0.5,)
    notes: Sequence[str] = ()


def model_class(source: str) -> Any:
    """The class of transformers that the configuration names, or else the one for its model type with no head."""
    config, _ = hub.read_config(source)
    is_timm = "pretrained_cfg" in config  # timm's configurations name neither.
    if not isinstance(kind := config.get("model_type", "timm_wrapper" if is_timm else None), str):
        raise InputError(f"{source} is neither a transformers nor a diffusers model. Load it yourself in FILE.py:FUNC.")
    require("transformers.modeling_utils", source)
    transformers = require("transformers", source)
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"This transformers does not know the model type {kind!r} of {source}, and code that comes with a model is "
            "never run. Run `pip install --upgrade transformers`, or load it yourself in FILE.py:FUNC."
        )
    with hub.loading(source):
        if is_timm:
            require("timm", source)
        usual = "TimmWrapperForImageClassification" if is_timm and config.get("num_classes") else ""
        named = getattr(transformers, (config.get("architectures") or [usual])[0], None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
        headless = transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[kind]]
        return headless[0] if isinstance(headless, tuple) else headless


def arguments_of(module_class: type[nn.Module]) -> set[str]:
    return set(inspect.signature(module_class.forward).parameters)


def load_transformer(source: str, attention: str | None, pick: Callable[[Any], Any] = lambda model: model) -> Any:
    """The part that `pick` chooses, in float32 and eval mode."""
    if attention is not None:
        one_of("attention", attention, ATTENTIONS)
    declared = model_class(source)
    hub.check_not_quantized(source)
    weights = hub.weight_files(source)
    transformers = require("transformers", source)
    folder = weights.paths[0].parent
    if declared.can_generate():
        hub.find_optional_file(source, "generation_config.json")
    with hub.loading(source), quietly():
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # A configuration may name a kernel to download and run. With none, each part takes one of torch's own.
        config._attn_implementation = None
        config._experts_implementation = None
        model, info = declared.from_pretrained(
            folder,
            config=config,
            variant=weights.variant,
            attn_implementation=attention,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    part = pick(model)
    # transformers fills in missing weights at random, and only logs it.
    prefix = next(name for name, module in model.named_modules() if module is part)
    lacking = (key for key in info["missing_keys"] if key.startswith(prefix) and not _UNUSED.search(key))
    if missing := sorted(lacking):
        raise InputError(f"{source} lacks {len(missing)} weights, such as {missing[0]}. Save or download it again.")
    return part.float().eval()


def normalisation(source: str) -> Normalisation:
    path = hub.find_optional_file(source, "preprocessor_config.json", "processor_config.json")
    if path is not None:
        processor = hub.read_json(path)
        processor = processor.get("image_processor", {}) if path.name == "processor_config.json" else processor
    elif timm := hub.read_config(source)[0].get("pretrained_cfg"):
        processor = {"image_mean": timm.get("mean"), "image_std": timm.get("std")}
    else:
        note = "No preprocessor_config.json was found, so images are normalised with a mean and deviation of 0.5."
        return Normalisation(notes=[note])
    if processor.get("do_normalize") is False:
        return Normalisation([0.0], [1.0])

    def numbers(key: str) -> list[float]:
        given = 0.5 if processor.get(key) is None else processor[key]
        values = given if isinstance(given, list) else [given]
        try:
            return [float(value) for value in values] or [0.5]
        except (TypeError, ValueError):
            raise InputError(f"{key}={given!r:.60} in the processor of {source} is not numbers. Correct it.") from None

    return Normalisation(numbers("image_mean"), numbers("image_std"))


@contextmanager
def quietly() -> Iterator[None]:
    """transformers draws progress bars, and gives advice on arguments that the user did not pass."""
    logging = require("transformers.utils.logging", "A Hugging Face model")
    had_bars = logging.is_progress_bar_enabled()
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
