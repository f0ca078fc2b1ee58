"""The plugin's device belongs to its process, so each of these starts one."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from workbench.backends.onnxruntime.vulkan import Vulkan
from workbench.backends.protocol import Compiler, Layered, Scripted, Watchable
from workbench.environment import software_vulkan
from workbench.results.errors import UnavailableError

SWIFTSHADER = "/usr/lib/chromium/vk_swiftshader_icd.json"  # a second real driver, which Debian's chromium brings


@pytest.fixture(scope="module")
def lavapipe():
    return software_vulkan.install()


def in_new_process(source, **variables):
    """What `source` leaves in `answer`."""
    imports = "import json\nfrom workbench.backends.onnxruntime import vulkan"
    program = f"{imports}\n{textwrap.dedent(source)}\nprint(json.dumps(answer))"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    child = subprocess.run([sys.executable, "-c", program], env=inherited | variables, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


def test_the_workaround_and_the_backend_run_on_vulkan_and_only_the_former_pins(lavapipe, tmp_path):
    pinned, stayed, on_device, fell_back, errors = in_new_process(
        f"""
        import gc, pathlib, torch
        from workbench.backends.recipes import as_backend

        class Model(torch.nn.Module):
            def forward(self, x):
                return (torch.nn.functional.gelu(x).tanh(),)

        x, backend, scope = torch.randn(3, 5), vulkan.Vulkan("software"), {{"_variables": {{}}}}
        recipe = backend.workarounds(["aten.gelu.default"])[0][1]
        exec(compile(as_backend._keeping_variables(recipe), "recipe", "exec"), scope)
        run = scope["load"](Model(), (x,))
        stayed = recipe.check(scope.pop("_variables"), ["aten.gelu.default", "aten.tanh.default"])
        session = next(cell.cell_contents for cell in run.__closure__ if hasattr(cell.cell_contents, "run"))
        pinned = {{n.op_type: p.ep_name for p in session.get_provider_graph_assignment_info() for n in p.get_nodes()}}
        outputs = [run(x)[0]]
        del run, session
        gc.collect()
        scope["onnxruntime"].unregister_execution_provider_library("webgpu")

        backend.build(Model(), (x,), pathlib.Path({str(tmp_path)!r}))
        program = backend.open(pathlib.Path({str(tmp_path)!r}))
        outputs += program(x)
        answer = [pinned, stayed, *program.placement(), [(y - Model()(x)[0]).abs().max().item() for y in outputs]]
    """,
        VK_LOADER_DEBUG="layer",
    )  # the loader reads this once, and here the recipe loads it first

    assert (pinned["Gelu"], pinned["Tanh"]) == ("CPUExecutionProvider", "WebGpuExecutionProvider")
    assert stayed == ["aten.tanh.default"]
    assert (on_device, fell_back) == ({"Gelu": 1, "Tanh": 1}, {})
    assert errors == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize(("wanted", "name"), [("swift", "SwiftShader Device"), ("llvmpipe", "llvmpipe (LLVM")])
def test_of_two_drivers_the_one_asked_for_runs(lavapipe, wanted, name):
    facts = in_new_process(
        f"answer = vulkan.Vulkan({wanted!r}).describe()", VK_DRIVER_FILES=f"{SWIFTSHADER}:{lavapipe.manifest}"
    )
    assert facts["device"].startswith(name)
    assert facts["device"].endswith("a software driver on the CPU")


def test_a_gpu_that_does_not_start_gives_way_to_the_software_driver_and_says_so(lavapipe):
    facts = in_new_process("""
        gpu = vulkan.Device("Old GPU", "discrete GPU", "1.0.0", "", "", ())
        ways = [vulkan.Route((gpu,), {"VK_DRIVER_FILES": "/none.json"}), *vulkan.routes("software")]
        vulkan.routes = lambda wanted: ways
        answer = vulkan.Vulkan().describe()
    """)
    assert facts["Vulkan driver"].startswith("llvmpipe Mesa 26.2.")
    assert facts["Software driver"].startswith("The plugin refused the GPU (Old GPU: ")


def test_without_a_driver_nothing_runs(monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", "/no/driver.json")
    with pytest.raises(
        UnavailableError, match=r"There is no Vulkan device.*VK_DRIVER_FILES is set to /no/driver\.json"
    ):
        Vulkan().describe()


def test_it_is_a_compiler_whose_last_step_is_itself(lavapipe):
    backend = Vulkan(device="software", optimization="basic")
    assert [isinstance(backend, ability) for ability in (Compiler, Scripted, Layered, Watchable)] == [
        True,
        True,
        True,
        False,
    ]
    last = backend.phases()[-1]
    assert last.backend(**last.options).recipe() == backend.recipe() != Vulkan(device="software").recipe()
