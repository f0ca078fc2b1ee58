import contextlib
import os
import re
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

from workbench.backends.executorch.remote.runner import Runner
from workbench.backends.recipes.printer import print_recipe
from workbench.results.errors import Crashed, Hung, InputError, Refused, UnavailableError

TRACE = ((3,), torch.int64, (0,))  # the stand-in's last output: process id, call, $STAND_IN_NUMBER
X = torch.arange(4.0)


def signature(*tensors):
    return [(tensor.shape, tensor.dtype, tensor.dim_order()) for tensor in tensors]


def opened(runner, pte, *inputs, timeout=30):
    layouts = signature(*(inputs or (X,)))
    return contextlib.closing(runner.open(pte, layouts, [*layouts, TRACE], timeout=timeout))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def hanging_pid(tmp_path, eventually):
    def wait():
        eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        return int((tmp_path / "pid").read_text())

    return wait


def test_calls_share_a_process_until_a_relaunch_and_nothing_is_left(route, runner_path, make_pte, eventually):
    runner = Runner(runner_path, env={"STAND_IN_NUMBER": 7, "ODD": "a 'b'\n$(exit 1)"}, **route.options)
    with opened(runner, make_pte()) as program:
        first, second = program(X), program(-X)
        program.relaunch()
        third = program(X + 1)

    assert [outputs[0].tolist() for outputs in (first, second, third)] == [[0, 1, 2, 3], [0, -1, -2, -3], [1, 2, 3, 4]]
    pids, calls, numbers = zip(*(outputs[1].tolist() for outputs in (first, second, third)), strict=True)
    assert (calls, numbers) == ((1, 2, 1), (7, 7, 7))
    assert pids[0] == pids[1] != pids[2]
    assert list(route.scratch.iterdir()) == []
    eventually(lambda: is_gone(pids[2]))


@pytest.mark.parametrize("build", ["silent", "old"])
def test_builds_without_logging_or_server_mode_count_calls_too(runner_path, make_pte, build):
    with opened(Runner(runner_path, env={"STAND_IN_BUILD": build}), make_pte()) as program:
        assert [program(X)[1][1].item() for _ in range(3)] == [1, 2, 3]
        assert ("Repeated calls" in program.facts()) == (build == "old")


def test_tensors_travel_in_the_exported_dim_order(runner_path, make_pte):
    image = torch.arange(24.0).reshape(1, 2, 3, 4)
    others = [torch.tensor(True), torch.empty(0, 3), torch.randn(300_000).bfloat16()]
    inputs = signature(image.contiguous(memory_format=torch.channels_last), *others)
    outputs = [((24,), torch.float32, (0,)), *inputs[1:], TRACE]
    runner = Runner(runner_path)

    with contextlib.closing(runner.open(make_pte(), inputs, outputs, timeout=30)) as program:
        stored, *copies, _ = program(image, *others)
        with pytest.raises(InputError, match=r"takes \(torch.float32\[1, 2, 3, 4\].*are \(torch.float64"):
            program(image.double(), *others)
    with contextlib.closing(runner.open(make_pte(), inputs, [*inputs, TRACE], timeout=30)) as program:
        returned = program(image, *others)[0]

    assert stored[:4].tolist() == [0, 12, 1, 13]
    torch.testing.assert_close([returned, *copies], [image, *others], rtol=0, atol=0)


def test_a_signal_during_a_call_is_a_crash_and_the_next_call_starts_afresh(route, runner_path, make_pte):
    with opened(Runner(runner_path, **route.options), make_pte(do="crash", at=2)) as program:
        program(X)
        with pytest.raises(Crashed, match=r"killed by SIGSEGV\. vkQueueSubmit returned -4"):
            program(X)
        assert program(X)[1][1] == 1


def test_a_call_that_does_not_end_is_a_hang_and_is_killed(runner_path, make_pte, hanging_pid, eventually):
    with opened(Runner(runner_path), make_pte(do="hang", at=1), timeout=1) as program:
        with pytest.raises(Hung, match="within 1 s"):
            program(X)
        eventually(lambda: is_gone(hanging_pid()))


@pytest.mark.parametrize(
    ("build", "message"),
    [("", "built without VulkanBackend"), ("old", "built without VulkanBackend"), ("silent", "SIGABRT.*LOGGING=ON")],
)
def test_an_abort_while_loading_is_not_a_crash(runner_path, make_pte, tmp_path, build, message):
    runner = Runner(runner_path, env={"STAND_IN_BUILD": build}, folder=tmp_path)
    with pytest.raises(UnavailableError, match=message):
        opened(runner, make_pte(backend="VulkanBackend"))
    assert list(tmp_path.glob("workbench.*")) == []


@pytest.mark.parametrize(
    ("do", "error", "words"),
    [
        ("refuse", Refused, r"failed with status 0x12 \| KernelCall failed .* aten::cat.out"),
        ("lack a feature", UnavailableError, r"lacks a feature \(VK_KHR_8bit_storage\).*where_bool.*skip_bool_tensors"),
        ("run out of memory", UnavailableError, "lack of memory"),
    ],
)
def test_a_runner_that_ends_for_these_reasons_has_not_crashed(runner_path, make_pte, do, error, words):
    with opened(Runner(runner_path), make_pte(do=do, at=1)) as program, pytest.raises(error, match=words):
        program(X)


@pytest.mark.parametrize("what", ["std::bad_alloc", "Error: vmaCreateImage returned VK_ERROR_OUT_OF_DEVICE_MEMORY"])
def test_an_exception_for_lack_of_memory_is_no_crash(runner_path, make_pte, what):
    program = opened(Runner(runner_path), make_pte(do="throw", what=what, at=1))
    with program as run, pytest.raises(UnavailableError, match="lack of memory"):
        run(X)


def test_threads_reach_the_runner_and_its_reproducer(runner_path, make_pte):
    runner, scope = Runner(runner_path, threads=3), {}
    exec(print_recipe(runner.standalone.load), scope)

    with opened(runner, make_pte()) as program:
        assert program(X)[1][2] == 3
    assert scope["load"](make_pte().read_bytes(), "forward", [], [TRACE])()[0][2] == 3


def test_values_that_are_no_tensors_keep_their_numbers(runner_path, make_pte):
    layouts = [None, *signature(X)]
    program = Runner(runner_path).open(make_pte(nones=[0]), layouts, [*layouts, TRACE], timeout=30)
    with contextlib.closing(program):
        assert [list(output.shape) for output in program(X)] == [[4], [3]]

    exec(print_recipe(Runner(runner_path).standalone.load), scope := {})
    assert scope["load"](make_pte(nones=[0]).read_bytes(), "forward", layouts, [*layouts, TRACE])(X)[0].equal(X)


def test_an_old_runner_does_not_run_another_method_in_silence(runner_path, make_pte):
    runner = Runner(runner_path, env={"STAND_IN_BUILD": "old"})
    with pytest.raises(UnavailableError, match="first method in place of forward"):
        runner.open(make_pte(), [], [TRACE], timeout=30, is_first_method=False)


@pytest.mark.parametrize(
    ("build", "message"),
    [("qualcomm", "is a vendor's own runner"), ("unlinked", r"needs libc\+\+_shared\.so.*env\.LD_LIBRARY_PATH")],
)
def test_a_runner_that_cannot_serve_gets_advice_that_helps(runner_path, make_pte, build, message):
    with pytest.raises(UnavailableError, match=message):
        opened(Runner(runner_path, env={"STAND_IN_BUILD": build}), make_pte())


def test_a_signal_is_named_by_the_machine_that_raised_it(runner_path, make_pte, monkeypatch):
    monkeypatch.setattr(signal, "Signals", None)  # This machine's table must not be asked.
    with opened(Runner(runner_path), make_pte(do="crash", at=1)) as run, pytest.raises(Crashed, match="by SIGSEGV"):
        run(X)


@pytest.mark.parametrize("build", ["", "old"])
def test_an_earlier_output_is_never_taken_for_a_new_one(runner_path, make_pte, build):
    with opened(Runner(runner_path, env={"STAND_IN_BUILD": build}), make_pte(do="write nothing", at=2)) as program:
        program(X)
        with pytest.raises(UnavailableError, match=r"outputs of \[\] bytes|without writing its outputs"):
            program(X)


def test_an_output_of_another_size_is_refused(runner_path, make_pte):
    program = Runner(runner_path).open(make_pte(), signature(X), [*signature(X.double()), TRACE], timeout=30)
    with contextlib.closing(program), pytest.raises(UnavailableError, match=r"\[16, 24\] bytes.*declares \[32, 24\]"):
        program(X)


def test_a_killed_caller_leaves_no_process_and_no_file(route, runner_path, make_pte, hanging_pid, eventually):
    options = {name: str(value) for name, value in route.options.items()}
    source = (
        "import pathlib, torch; from workbench.backends.executorch.remote.runner import Runner; "
        f"pte = pathlib.Path({str(make_pte(do='hang', at=1))!r}); "
        f"Runner({runner_path!r}, **{options!r}).open(pte, [], [{TRACE!r}], timeout=60)()"
    )
    with subprocess.Popen([sys.executable, "-c", source], start_new_session=True) as caller:
        pid = hanging_pid()
        assert len(list(route.scratch.iterdir())) == 1
        os.killpg(caller.pid, signal.SIGKILL)

    eventually(lambda: is_gone(pid) and not list(route.scratch.iterdir()))


def test_the_recipe_runs_a_model_without_the_workbench(route, runner_path, make_pte, eventually):
    image = ((1, 2, 3, 4), torch.bfloat16, (0, 2, 3, 1))
    lines = [
        print_recipe(Runner(runner_path, **route.options).standalone.load),
        "import sys",
        "os.environ.update(STAND_IN_NUMBER='7', WORKBENCH_GIVEN_VARIABLES='STAND_IN_NUMBER')",
        "x = torch.arange(24.0).reshape(1, 2, 3, 4).bfloat16()",
        f"run = load({make_pte(do='crash', at=3).read_bytes()!r}, 'forward', [{image}], [{image}, {TRACE}])",
        "for _ in range(3):",
        "    y, trace = run(x)",
        "    print(y.equal(x), trace[1:].tolist(), 'workbench' in sys.modules, flush=True)",
    ]
    script = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)

    assert script.stdout == "True [1, 7] False\nTrue [2, 7] False\n", script.stderr
    assert "vkQueueSubmit returned -4" in script.stderr
    assert re.search("SIGSEGV|exit status 139", script.stderr.splitlines()[-1])
    eventually(lambda: not list(route.scratch.iterdir()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runner": "/no/such/runner"}, "is not a file"),
        ({"runner": __file__}, "chmod"),
        ({"via": "usb"}, "Use via=adb or via=ssh"),
        ({"via": "ssh"}, "needs host="),
        ({"via": "ssh", "host": "-v"}, "not a host name"),
        ({"via": "ssh", "host": "127.0.0.1", "port": "x"}, "must be a number"),
        ({"via": "ssh", "host": "127.0.0.1", "identity": "/no/key"}, "identity=/no/key is not a file"),
        ({"via": "adb", "port": 22}, "port= is not an option of via=adb, which takes: serial, folder"),
        ({"env": {"A B": "1"}}, "cannot be the name of a variable"),
    ],
)
def test_wrong_options_are_refused_at_once(runner_path, options, message):
    with pytest.raises(InputError, match=message):
        Runner(**{"runner": runner_path, **options})


def test_another_program_is_not_taken_for_a_runner(make_pte):
    with pytest.raises(UnavailableError, match="is no executor_runner for this machine"):
        opened(Runner("/bin/true"), make_pte())


def test_ssh_describes_the_machine_and_finds_a_runner_that_is_only_there(sshd, runner_path, make_pte):
    os.symlink(runner_path, sshd.folder / "runner there")
    runner = Runner("~/runner there", "ssh", env={"VK_DRIVER_FILES": "/none.json"}, **sshd.options)

    facts = runner.describe()

    assert facts["device"].endswith(", over ssh")
    assert facts["Runner's system"] == f"Linux {os.uname().release} {os.uname().machine}"
    assert "llvmpipe" not in facts["Vulkan device"]
    with opened(runner, make_pte()) as program:
        assert program(X)[0].equal(X)
    with pytest.raises(UnavailableError, match=r"a file neither here nor on 127\.0\.0\.1"):
        Runner("~/absent", "ssh", **sshd.options).describe()


def test_ssh_says_why_it_cannot_log_in(sshd, runner_path, tmp_path):
    (tmp_path / "config").write_text(f"UserKnownHostsFile {tmp_path}/none\n")
    for change, message in [
        ({"identity": sshd.folder / "stranger"}, "Permission denied.*identity=KEYFILE"),
        ({"config": tmp_path / "config"}, "Connect once with ssh yourself"),
        ({"folder": "/no/such/folder"}, "No scratch folder could be made on 127.0.0.1"),
    ]:
        with pytest.raises(UnavailableError, match=message):
            Runner(runner_path, "ssh", **{**sshd.options, **change}).describe()


def test_a_lost_ssh_connection_is_not_a_crash(sshd, runner_path, make_pte, hanging_pid, eventually):
    def cut():
        hanging_pid()
        for session in psutil.Process(sshd.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if session.name().startswith("sshd"):
                    session.kill()

    with opened(Runner(runner_path, "ssh", **sshd.options), make_pte(do="hang", at=1)) as program:
        threading.Thread(target=cut).start()
        with pytest.raises(UnavailableError, match=r"The ssh connection was lost \((?!.*127)"):
            program(X)
    eventually(lambda: is_gone(hanging_pid()))


def test_adb_describes_the_phone_but_not_its_serial_number(phone, runner_path):
    assert Runner(runner_path, "adb").describe() == {
        "device": "Google Pixel 8 (Mali-G715)",
        "Model": "Google Pixel 8",
        "SoC": "Google Tensor G3",
        "Android": "14 (API 34, AP2A)",
        "GPU": "Mali-G715",
        "Vulkan device": "Mali-G715 (integrated GPU)",
        "Vulkan driver": "Mali-G715 v1.r46p0",
        "Vulkan API": "1.3.247",
        "Vulkan fp16 features": "shaderFloat16, storageBuffer16BitAccess",
        "Vulkan texture limits": "16384 in 2D, 2048 in 3D",
    }
    (phone / "bin" / "cmd").unlink()
    assert Runner(runner_path, "adb").describe()["GPU"] == "ARM, Mali-G715, OpenGL ES 3.2 v1.r46p0"


def test_adb_pushes_once_and_keeps_only_the_runners_logcat_lines(phone, runner_path, make_pte):
    (phone / "devices").write_text("PHONE1\tunauthorized\n1234\tdevice\n")
    runner = Runner(runner_path, "adb", serial=1234, env={"STAND_IN_BUILD": "android"})
    with opened(runner, make_pte(do="crash", at=2)) as program:
        program(X)
        program.relaunch()
        pid = program(X)[1][0].item()
        with pytest.raises(Crashed, match="vkQueueSubmit returned -4"):
            program(X)
        own, *dump = program.facts()["logcat"].splitlines()

    assert own == f"E/ExecuTorch({pid:5}): vkQueueSubmit returned -4"
    assert [line.partition("): ")[2].split()[0] for line in dump] == ["signal", "#00", "#01", "#02"]

    pushed = [line.split()[2] for line in (phone / "commands").read_text().splitlines() if line.startswith("push")]
    assert [name for name in pushed if name != "start.sh"] == ["runner", "model.pte", "in-0.bin"]


@pytest.mark.parametrize("only_later", [False, True])
def test_androids_crash_dump_does_not_hide_why_loading_failed(phone, runner_path, make_pte, only_later):
    runner = Runner(runner_path, "adb", env={"STAND_IN_BUILD": "android"})
    pte = make_pte(operator="aten::erf.out", only_later=only_later)
    with pytest.raises(UnavailableError) as raised, opened(runner, pte) as program:
        program(X)

    assert re.match(r".*could not load.*SIGABRT\. Missing operator: \[0\] aten::erf.out \| Loading", str(raised.value))
    assert re.findall(r"frame_\d+", str(raised.value)) == ["frame_0", "frame_1", "frame_2"]


def test_a_crash_is_still_one_when_logcat_has_dropped_the_line_on_loading(phone, runner_path, make_pte):
    runner = Runner(runner_path, "adb", env={"STAND_IN_BUILD": "android"})
    with opened(runner, make_pte(do="throw", what="std::out_of_range", at=1)) as program:
        (phone / "ring").write_text("62")  # the dump alone
        with pytest.raises(Crashed, match=r"SIGABRT.*Abort message: 'terminating .* std::out_of_range'"):
            program(X)


def test_the_adb_of_windows_is_refused_at_once(phone, runner_path):
    (phone / "windows").touch()
    with pytest.raises(UnavailableError, match=r"adb\.exe.*usbipd"):
        Runner(runner_path, "adb").describe()


@pytest.mark.parametrize(
    ("devices", "serial", "message"),
    [
        ("", None, "sees no device. Plug the phone in"),
        ("A\tdevice\nB\tdevice\n", None, "sees 2 devices: A, B. Choose one with serial="),
        ("A\tdevice\n", "B", "sees no device B, only A"),
        ("A\tunauthorized\n", None, "accept the USB debugging prompt"),
        ("A\toffline\n", None, "Plug it in again"),
        ("A\tno permissions (user in plugdev group; are your udev rules wrong?); see [link]\n", None, "udev rule for"),
    ],
)
def test_adb_says_what_is_wrong_with_the_devices(phone, runner_path, devices, serial, message):
    (phone / "devices").write_text(devices)
    with pytest.raises(UnavailableError, match=message):
        Runner(runner_path, "adb", serial=serial).describe()


def test_a_pulled_cable_is_not_a_crash(phone, runner_path, make_pte, hanging_pid, eventually):
    def pull_cable():
        hanging_pid()
        (phone / "devices").write_text("")
        for child in psutil.Process().children():  # adbd hangs up on its shells
            with contextlib.suppress(ProcessLookupError):
                if f"shell {child.pid} " in (phone / "commands").read_text():
                    os.killpg(child.pid, signal.SIGHUP)

    with opened(Runner(runner_path, "adb"), make_pte(do="hang", at=2)) as program:
        program(X)
        threading.Thread(target=pull_cable).start()
        for _ in range(2):
            with pytest.raises(UnavailableError, match=r"connection to the Android device was lost.*Check the cable"):
                program(X)
    eventually(lambda: is_gone(hanging_pid()) and not list((phone / "tmp").iterdir()))
