import os

import psutil

from workbench.worker.launch import Launcher, scratch_root
from workbench.worker.process import WorkerProcess


def launcher():
    taken = Launcher.take(["workbench.worker.serve"], (), {}, {})
    taken.release()
    return taken


def test_a_launcher_outlasts_the_variable_that_dynamo_sets_but_not_one_that_libraries_read(monkeypatch, tmp_path):
    first = launcher()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert launcher() is first
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert launcher() is not first


def test_families_have_launchers_of_their_own_from_one_import_of_torch():
    with WorkerProcess(lambda: None) as plain, WorkerProcess(lambda: None, no_telemetry={"QUIET": "1"}) as quiet:
        first, second = (psutil.Process(worker.pid).parent() for worker in (plain, quiet))
        assert first != second
        assert first.parent() == second.parent() != psutil.Process(os.getpid())


def test_idle_launchers_for_other_variables_end_and_leave_our_files():
    (kept := scratch_root() / "kept").touch()
    launchers = []
    for number in range(4):
        launchers.append(Launcher.take((), (), {"SETTING": str(number)}, {}))
        launchers[-1].release()
    assert [each.is_alive for each in launchers] == [False, True, True, True]
    assert kept.exists()
