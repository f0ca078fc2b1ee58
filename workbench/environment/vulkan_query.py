"""A script that prints the Vulkan loader's devices as JSON, under the specification's own field names.

It runs in a process of its own, since a broken driver can crash or hang its caller, and imports only the standard
library, so that it can be piped to the Python of another machine.
"""

import ctypes
import json
import os
import sys
from ctypes import byref, c_char, c_char_p, c_int32, c_uint32, c_uint64, c_void_p

LOADER_VARIABLE = "WORKBENCH_VULKAN_LOADER"
_LOADERS = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}
_VULKAN_1_1 = (1 << 22) | (1 << 12)
_INCOMPATIBLE_DRIVER = -9
# These are the VkStructureType values of the VkPhysicalDevice structures in the specification.
_FEATURES_2 = 1000059000
_PROPERTIES_2 = 1000059001
_DRIVER_PROPERTIES = 1000196000
_FLOAT16_INT8, _STORAGE_16BIT = 1000082000, 1000083000


def _struct(kind: int, *fields: tuple, then: object = None) -> ctypes.Structure:
    """A zeroed Vulkan structure of this VkStructureType, chained to `then`."""
    header = [("sType", c_uint32), ("pNext", c_void_p)]
    layout = type("Struct", (ctypes.Structure,), {"_fields_": [*header, *fields]})
    return layout(kind, ctypes.addressof(then) if isinstance(then, ctypes.Structure) else None)


def _words(names: str) -> list:
    return [(name, c_uint32) for name in names.split()]


def _describe(vk: ctypes.CDLL, device: c_void_p) -> dict:
    # Drivers skip chained structures that they do not know, which then stay zero.
    texts = ("driverName", c_char * 256), ("driverInfo", c_char * 256)
    driver = _struct(_DRIVER_PROPERTIES, *_words("driverID"), *texts, *_words("conformanceVersion"))
    core = _struct(
        _PROPERTIES_2,
        *_words("apiVersion driverVersion vendorID deviceID deviceType"),
        ("deviceName", c_char * 256),
        ("pipelineCacheUUID", c_char * 16),
        *_words("padding maxImageDimension1D maxImageDimension2D maxImageDimension3D"),  # the limits are 8-aligned
        ("rest", c_uint64 * 128),  # more room than the rest of VkPhysicalDeviceProperties needs
        then=driver,
    )
    storage = _struct(_STORAGE_16BIT, *_words("storageBuffer16BitAccess uniformAndStorageBuffer16BitAccess push io"))
    arithmetic = _struct(_FLOAT16_INT8, *_words("shaderFloat16 shaderInt8"), then=storage)
    features = _struct(_FEATURES_2, ("core", c_uint32 * 55), then=arithmetic)
    vk.vkGetPhysicalDeviceProperties2(device, byref(core))
    vk.vkGetPhysicalDeviceFeatures2(device, byref(features))

    wanted = [
        (core, "deviceName deviceType apiVersion driverVersion vendorID deviceID"),
        (core, "maxImageDimension2D maxImageDimension3D"),
        (driver, "driverName driverInfo"),
        (arithmetic, "shaderFloat16 shaderInt8"),
        (storage, "storageBuffer16BitAccess uniformAndStorageBuffer16BitAccess"),
    ]
    found = {name: getattr(struct, name) for struct, names in wanted for name in names.split()}
    return {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value for name, value in found.items()
    }


def query() -> dict:
    loader = os.environ.get(LOADER_VARIABLE) or _LOADERS.get(sys.platform, "libvulkan.so.1")
    try:
        vk = ctypes.CDLL(loader)
    except OSError:
        return {"problem": f"the Vulkan loader ({loader}) is not installed", "loader": False}

    application = _struct(
        0, ("name", c_char_p), *_words("version"), ("engine", c_char_p), *_words("engineVersion apiVersion")
    )
    application.apiVersion = _VULKAN_1_1
    request = _struct(
        1,
        *_words("flags"),
        ("application", c_void_p),
        *_words("layerCount"),
        ("layers", c_void_p),
        *_words("extensionCount"),
        ("extensions", c_void_p),
    )
    request.application = ctypes.addressof(application)
    instance = c_void_p()
    vk.vkCreateInstance.restype = c_int32
    status = vk.vkCreateInstance(byref(request), None, byref(instance))
    if status == _INCOMPATIBLE_DRIVER:
        return {"problem": "the Vulkan loader finds no driver"}
    if status:
        return {"problem": f"vkCreateInstance failed with VkResult {status}"}

    count = c_uint32()
    vk.vkEnumeratePhysicalDevices(instance, byref(count), None)
    handles = (c_void_p * count.value)()
    vk.vkEnumeratePhysicalDevices(instance, byref(count), handles)
    return {"devices": [_describe(vk, c_void_p(handle)) for handle in handles[: count.value]]}


if __name__ == "__main__":
    print("\n" + json.dumps(query()))  # on a line of its own: drivers print too
