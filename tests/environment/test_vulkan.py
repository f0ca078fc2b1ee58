import sys

import pytest

from workbench.environment import software_vulkan, vulkan
from workbench.environment.vulkan import Device, Survey
from workbench.environment.vulkan_query import LOADER_VARIABLE
from workbench.environment.vulkan_routes import routes
from workbench.results.errors import UnavailableError

NVIDIA = Device("NVIDIA H100", "discrete GPU", "1.4.0", "NVIDIA", "580", (), 0x10DE, 0x2330)
INTEL = Device("Intel UHD", "integrated GPU", "1.3.0", "Intel Mesa", "22", (), 0x8086, 0x9A49)
OLD = Device("llvmpipe (LLVM 15)", "software", "1.3.0", "llvmpipe", "22", (), 0x10005)
OURS = Device("llvmpipe (LLVM 23)", "software", "1.4.0", "llvmpipe", "26", (), 0x10005)


def test_the_installed_driver_is_listed_with_its_fp16_features_and_is_not_installed_twice():
    installation = software_vulkan.install()
    written = installation.manifest.stat().st_mtime_ns

    (device,) = installation.survey().devices

    assert (device.type, device.driver_name, device.api_version[:4]) == ("software", "llvmpipe", "1.4.")
    assert device.driver_info.startswith("Mesa 26.2.")
    assert device.fp16_features == ("shaderFloat16", "storageBuffer16BitAccess", "uniformAndStorageBuffer16BitAccess")
    assert software_vulkan.install().manifest.stat().st_mtime_ns == written


def test_a_missing_loader_is_told_from_a_missing_driver():
    no_driver = {LOADER_VARIABLE: str(software_vulkan.install().loader), "VK_DRIVER_FILES": "/none.json"}
    assert vulkan.survey(no_driver) == Survey((), "the Vulkan loader finds no driver", True)
    assert vulkan.survey({LOADER_VARIABLE: "none.so"}) == Survey(
        (), "the Vulkan loader (none.so) is not installed", False
    )


def test_installing_without_rattler_names_it(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(UnavailableError, match="pip install py-rattler"):
        software_vulkan.install()
    assert software_vulkan.installed() is None


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def machine(*devices, loader=True, installed=True):
        def survey(variables=None):
            if "VK_DRIVER_FILES" in (variables or {}):
                return Survey((OURS,))
            return Survey(devices) if loader or variables else Survey((), "no loader", False)

        monkeypatch.setattr(vulkan, "survey", survey)
        monkeypatch.setattr(
            software_vulkan, "installed", lambda: software_vulkan.Installation(tmp_path) if installed else None
        )

    monkeypatch.delenv("VK_DRIVER_FILES", raising=False)
    monkeypatch.delenv("VK_ICD_FILENAMES", raising=False)
    return machine


@pytest.mark.parametrize(
    ("devices", "wanted", "expected"),
    [
        ((NVIDIA, OLD), None, [(NVIDIA, OLD), (OURS,)]),
        ((OLD,), None, [(OURS,)]),
        ((NVIDIA, OLD), "software", [(OURS,)]),
        ((NVIDIA, INTEL, OLD), "gpu", [(NVIDIA, INTEL)]),
        ((NVIDIA, INTEL), "intel", [(INTEL,)]),
        ((NVIDIA, INTEL), "1", [(INTEL,)]),
    ],
)
def test_a_gpu_comes_first_and_a_chosen_device_has_no_substitute(machine, devices, wanted, expected):
    machine(*devices)
    assert [route.devices for route in routes(wanted)] == expected


def test_our_loader_reaches_a_gpu_whose_system_has_none(machine):
    machine(NVIDIA, loader=False)
    first = routes()[0]
    assert (first.devices, first.own_loader, first.own_driver) == ((NVIDIA,), True, False)


@pytest.mark.parametrize(
    ("devices", "wanted", "message"),
    [
        ((), None, "run `workbench backends --install-software-vulkan`"),
        ((OLD,), "gpu", r"No Vulkan device matches device=gpu. There is: llvmpipe \(LLVM 15\)"),
        ((NVIDIA, NVIDIA), "1", "cannot tell device=1 from its twin"),
    ],
)
def test_no_way_to_a_device_is_an_error_with_the_fix(machine, devices, wanted, message):
    machine(*devices, installed=False)
    with pytest.raises(UnavailableError, match=message):
        routes(wanted)
