"""Lines as a real Vulkan runner wrote them, under conda-forge's Vulkan loader."""

from workbench.backends.executorch.remote import logs

LOADER = """[Vulkan Loader] DRIVER:              ||
[Vulkan Loader] DRIVER:                Using "llvmpipe (LLVM 23.1.1, 256 bits)" with driver: "/lib/libvulkan_lvp.so"
"""
ABORT = logs.Exit(134, "ABRT")


def test_a_runner_that_is_older_than_its_file_is_told_by_the_operator_that_it_lacks():
    log = LOADER + "In function build_graph(), assert failed (VK_HAS_OP(op_name)): Missing operator: aten.mul.Scalar"

    assert "aten.mul.Scalar. The runner may be older" in str(logs.load_failure(ABORT, log))


def test_the_loaders_own_lines_name_the_device_and_stay_out_of_a_message():
    assert logs.vulkan_device(LOADER) == "llvmpipe (LLVM 23.1.1, 256 bits)"
    assert str(logs.load_failure(ABORT, LOADER + "no such shader")).endswith("SIGABRT. no such shader")
