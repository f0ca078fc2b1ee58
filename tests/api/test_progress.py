import sys
import time

from workbench.api.progress import watched


def test_a_long_step_is_told_again_until_the_work_ends(monkeypatch, capsys):
    monkeypatch.setattr("workbench.api.progress._LONGEST_SILENCE", 0.05)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    told = ""
    with watched(True) as control:
        control.progress("loading the case")
        deadline = time.monotonic() + 30
        while "so far" not in told and time.monotonic() < deadline:
            time.sleep(0.01)
            told += capsys.readouterr().err
    assert told.count("loading the case") >= 2

    capsys.readouterr()
    time.sleep(0.2)
    assert not capsys.readouterr().err
