"""Which of the recorded facts about a machine bear on an investigation. A maintainer should not read the rest."""

from __future__ import annotations

import re

from workbench.report.summary import Summary

# Facts whose names match the first pattern bear only on a backend whose name, engine or device matches the second.
_ONLY_WITH = {
    # A browser that has opened a link has its own machine's drivers.
    r"^Vulkan |^Variables (VK|MESA|LP|GALLIVM|RADV|ANV|MVK)_": r"vulkan|^(?!.*(open=link|via=adb)).*webgpu",
    r"^Precision flags cud|^Variables (CUDA|CUBLAS|CUDNN|NVIDIA)": r"cuda|nvidia|tensorrt|rocm",
    r"^Packages (\S*triton|flash-attn|xformers)": r"cuda|nvidia|rocm|xpu",
    r"^Precision flags (mkldnn|float32_matmul|deterministic)": r"\btorch\b|inductor",
}
_MODEL_LIBRARIES = ("transformers", "diffusers")


def taking_part(summary: Summary) -> dict[str, dict[str, str]]:
    engines = [outcome.engine for outcome in summary.outcomes if outcome.engine]
    names = [*summary.case.specs, summary.case.reference_spec, *(f"{each.engine} {each.device}" for each in engines)]
    used = " ".join(names).lower()
    libraries = summary.case.libraries

    def bears(heading: str, name: str) -> bool:
        if heading == "Packages" and name in _MODEL_LIBRARIES:
            return libraries is None or name in libraries
        if (heading, name) == ("Vulkan", "Devices") and "llvmpipe" in used:
            return False  # The machine has no device of its own, which the software driver that ran makes up for.
        # A vendor's plugin may sit on top of any of these.
        needs = [need for fact, need in _ONLY_WITH.items() if re.search(fact, f"{heading} {name}")]
        return "plugin=" in used or all(re.search(need, used) for need in needs)

    kept = {head: {k: v for k, v in facts.items() if bears(head, k)} for head, facts in summary.facts.items()}
    return {heading: facts for heading, facts in kept.items() if facts}
