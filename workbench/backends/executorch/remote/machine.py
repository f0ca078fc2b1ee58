"""The facts about the machine that the runner runs on. None of them is its name or serial number."""

from __future__ import annotations

import json
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.backends.executorch.remote.shell import Shell
from workbench.backends.executorch.remote.transports import Ssh
from workbench.environment import vulkan


def describe_computer(shell: Shell, env: Mapping[str, str]) -> dict[str, str]:
    remote = isinstance(shell.transport, Ssh)
    system = shell.run("uname -srm")
    processor = shell.run(
        "{ grep -m 1 -E '^(model name|Model)' /proc/cpuinfo || sysctl -n machdep.cpu.brand_string; } 2>/dev/null"
    )
    processor = " ".join(processor.split(":", 1)[-1].split()) or system
    facts = {"device": f"{processor}, over ssh" if remote else processor, "Runner's system": system}

    # From a file, since a variable's value may hold a line break and the shell takes one line at a time.
    words = ["env", *(f"{name}={value}" for name, value in env.items()), "python3" if remote else sys.executable]
    shell.write("query.py", vulkan.query_source().encode())
    shell.write("query.sh", f"{shlex.join(words)} -I -S query.py\n".encode())
    try:
        survey = vulkan.Survey.from_output(shell.run("sh query.sh 2>/dev/null"))
    except ValueError:
        return {**facts, "Vulkan device": "unknown: listing them needs python3 and a working driver on that machine"}
    return {**facts, **(_vulkan_facts(survey.devices) or {"Vulkan device": f"none: {survey.problem}"})}


def describe_phone(shell: Shell) -> dict[str, str]:
    properties = dict(re.findall(r"^\[(.+?)\]: \[(.*)\]\r?$", shell.run("getprop"), re.MULTILINE))

    def words(*names: str) -> str:
        return " ".join(filter(None, (properties.get(f"ro.{name}") for name in names)))

    model = words("product.manufacturer", "product.model") or "an Android device"
    devices = _vkjson_devices(shell.run("cmd gpu vkjson"))
    if devices:
        gpu = devices[0].name
    else:
        gles = re.search(r"GLES: *(.+)", shell.run("dumpsys SurfaceFlinger | grep GLES:"))
        gpu = gles[1].strip() if gles else "unknown GPU"
    return {
        "device": f"{model} ({gpu})",
        "Model": model,
        "SoC": words("soc.manufacturer", "soc.model") or words("board.platform") or "unknown",  # ro.soc: Android 12 on
        "Android": f"{words('build.version.release')} (API {words('build.version.sdk')}, {words('build.display.id')})",
        "GPU": gpu,
        **(_vulkan_facts(devices) or {"Vulkan driver": "unknown: `cmd gpu vkjson` listed no device"}),
    }


def _vulkan_facts(devices: Sequence[vulkan.Device]) -> dict[str, str]:
    facts = [device.facts() for device in devices]
    return {name: "; ".join(each[name] for each in facts) for name in facts[0]} if facts else {}


def _vkjson_devices(text: str) -> list[vulkan.Device]:
    try:
        return [vulkan.Device.from_fields(_leaves(device)) for device in json.loads(text)["devices"]]
    except (ValueError, KeyError, TypeError, AttributeError):
        return []


def _leaves(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Android releases nest the same field under different structures, and leave those that a driver lacks zeroed."""
    leaves: dict[str, Any] = {}
    for name, value in tree.items():
        for leaf, found in (_leaves(value) if isinstance(value, dict) else {name: value}).items():
            leaves[leaf] = leaves.get(leaf) or found
    return leaves
