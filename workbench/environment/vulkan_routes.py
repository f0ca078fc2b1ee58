"""The ways to a Vulkan device, best first: a GPU, our software driver, the system's software driver."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass, field

from workbench.environment import software_vulkan, vulkan
from workbench.environment.software_vulkan import FOLDER_IN_CACHE
from workbench.environment.vulkan import Device
from workbench.environment.vulkan_query import LOADER_VARIABLE
from workbench.results.errors import UnavailableError

DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES")  # the second is for loaders before 1.3.207
_NVIDIA = 0x10DE  # its PCI vendor ID


@dataclass(frozen=True)
class Route:
    devices: tuple[Device, ...]  # an engine may take any of these
    variables: dict[str, str] = field(default_factory=dict)  # that steer the loader to them
    own_driver: bool = False  # the driver, or only the loader, is that of `software_vulkan`
    own_loader: bool = False

    def take(self) -> None:
        """Steer this process, before its engine first opens Vulkan. Reproducers hold these lines too."""
        if self.variables:
            os.environ.update(self.variables)
        if self.own_loader:
            # A Vulkan loader and Mesa's lavapipe from conda-forge. Without them, the system's are used.
            mesa = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache") + "/" + FOLDER_IN_CACHE
            if os.path.isdir(mesa):
                if self.own_driver:
                    os.environ.update(dict.fromkeys(DRIVER_VARIABLES, mesa + "/lavapipe.json"))
                ctypes.CDLL(mesa + "/lib/libvulkan.so.1")  # the engine asks for it by name, and so gets this copy


def routes(wanted: str | None = None) -> list[Route]:
    """`wanted` is "gpu", "software", a device's number or part of its name. Raises UnavailableError for none."""
    ours = software_vulkan.installed()
    system = vulkan.survey()
    own_loader = bool(ours) and not system.has_loader
    if ours and own_loader:  # GPU containers often have the driver and no loader
        system = vulkan.survey({LOADER_VARIABLE: str(ours.loader)})

    gpus = tuple(device for device in system.devices if not device.software)
    found = []
    if wanted is None and gpus:
        found.append(Route(system.devices, own_loader=own_loader))
    chosen = gpus if wanted is None else _matching(wanted, system.devices)
    if wanted is not None and chosen and not chosen[0].software:
        return [Route(chosen, _selecting(chosen[0]), own_loader=own_loader)]

    # Someone who names a driver wants that one or an error.
    spare = ours.survey().devices if ours and not _named_driver() else ()
    if spare and (wanted is None or (not wanted.isdecimal() and _matching(wanted, spare))):
        found.append(Route(spare, own_driver=True, own_loader=True))
    elif wanted is not None and chosen:
        found.append(Route(chosen, _selecting(chosen[0]), own_loader=own_loader))
    elif wanted is None and system.devices and not gpus:
        found.append(Route(system.devices, own_loader=own_loader))
    if found:
        return found

    if wanted is not None and (system.devices or spare) and wanted != "software":
        names = "; ".join(device.name for device in (*system.devices, *spare))
        raise UnavailableError(f"No Vulkan device matches device={wanted}. There is: {names}. {gpu_advice()}".strip())
    raise UnavailableError(
        f"There is no Vulkan device: {system.problem or 'no software driver is installed'}. {advice()}"
    )


def device_facts(device: Device, *, is_asked_for: bool, why: str = "No GPU is in use.") -> dict[str, str]:
    """For a report. A software driver that nobody asked for comes with `why` it was taken."""
    name = f"{device.name}, a software driver on the CPU" if device.software else device.name
    facts = {"device": name, **device.facts()}
    if device.software and not is_asked_for:
        facts["Software driver"] = f"{why} A verdict here says nothing of a GPU's driver. {gpu_advice()}".strip()
    return facts


def advice() -> str:
    """What to do when no route works."""
    if variable := _named_driver():
        return f"{variable} is set to {os.environ[variable]}: correct it, or unset it."
    gpu = gpu_advice() or "With a GPU, install its Vulkan driver and the loader (libvulkan1)."
    return f"To get Mesa's software driver, run `{software_vulkan.INSTALL_COMMAND}`. {gpu}"


def gpu_advice() -> str:
    if os.path.exists("/dev/nvidiactl") and not any(device.vendor_id == _NVIDIA for device in vulkan.devices()):
        return (
            "This machine has an NVIDIA GPU that Vulkan does not see: install the driver's graphics part "
            "(libnvidia-gl or nvidia-vulkan-icd), or start the container with NVIDIA_DRIVER_CAPABILITIES=all."
        )
    return ""


def _named_driver() -> str | None:
    return next((name for name in DRIVER_VARIABLES if os.environ.get(name)), None)


def _matching(wanted: str, devices: tuple[Device, ...]) -> tuple[Device, ...]:
    if wanted in ("gpu", "software"):
        return tuple(device for device in devices if device.software == (wanted == "software"))
    if wanted.isdecimal() and len(wanted) < 3:
        device = devices[int(wanted)] if int(wanted) < len(devices) else None
        if device and devices.index(device) != int(wanted):
            raise UnavailableError(
                f"The loader cannot tell device={wanted} from its twin. Hide the other {device.name}."
            )
        return (device,) if device else ()
    return tuple(device for device in devices if wanted.lower() in f"{device.name} {device.driver_name}".lower())


def _selecting(device: Device) -> dict[str, str]:
    """Variables that select this device. Not every loader obeys them, so the caller must check what it got."""
    vendor, model = f"{device.vendor_id:#x}", f"{device.device_id:#x}"
    return {
        "VK_LOADER_VENDOR_ID_FILTER": vendor,
        "VK_LOADER_DEVICE_ID_FILTER": model,
        "VK_LOADER_DEVICE_SELECT": f"{vendor}:{model}",
        "MESA_VK_DEVICE_SELECT": f"{device.vendor_id:x}:{device.device_id:x}",
        "MESA_VK_DEVICE_SELECT_FORCE_DEFAULT_DEVICE": "1",
    }
