from workbench.worker.launch import Launcher


def launcher():
    taken = Launcher.take(["workbench.worker.serve"], {}, {})
    taken.release()
    return taken


def test_a_launcher_outlasts_the_variable_that_dynamo_sets_but_not_one_that_libraries_read(monkeypatch, tmp_path):
    first = launcher()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert launcher() is first
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    assert launcher() is not first
