"""What the two ways to Qualcomm's QNN share: its libraries, and the emulator that stands in for the NPU on x86."""

from __future__ import annotations

import platform

from workbench.backends.pytorch.exported import installed_version

# Qualcomm's own wheel. It holds the QNN libraries, which ExecuTorch would otherwise download.
WHEEL = "onnxruntime-qnn"
DEFAULT_CHIP = "SM8650"  # Snapdragon 8 Gen 3


def is_emulated() -> bool:
    """On x86, QNN's library for the NPU (the HTP) is its emulator."""
    return platform.machine().lower() in ("x86_64", "amd64")


def qnn_version(backend: str) -> str:
    """Worker."""
    installed_version(WHEEL, backend, "qnn")
    from onnxruntime_qnn.build_and_package_info import qnn_version as version

    return str(version)


def emulator_facts(chip: str) -> dict[str, str]:
    """Every report warns of a backend that has the fact "emulator"."""
    return {"device": f"Qualcomm's x86 emulator of the {chip}'s NPU", "emulator": "QNN's HTP backend for x86"}
