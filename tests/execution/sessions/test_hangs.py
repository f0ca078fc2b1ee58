"""A call that is still at work is no hang, and one that only spins or sleeps is."""

import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from workbench.execution.sessions.hangs import Patience

LIMIT = 0.2
FOREVER = {
    "sleeps": "time.sleep(60)",
    "spins": "while True: pass",
    "writes": "while True: open('kernel', 'w').write('x'); time.sleep(0.02)",
    "compiles": "while True: subprocess.run(['sleep', '0.02'])",
    "waits": "subprocess.run(['cat'])",
    "allocates": "held = []\nwhile True: held.append(b'x' * (2 << 20)); sum(range(10**6))",
}


@pytest.mark.parametrize(
    ("does", "may_be_compiling", "least_limits", "is_a_hang"),
    [
        ("sleeps", True, 1, True),
        ("spins", False, 1, True),
        ("spins", True, 5, True),
        ("allocates", True, 5, False),
        ("waits", True, 5, False),
        ("writes", False, 7, False),
        ("compiles", True, 7, False),
    ],
)
def test_what_a_process_does_decides_how_long_it_gets_and_whether_it_hangs(
    tmp_path, monkeypatch, does, may_be_compiling, least_limits, is_a_hang
):
    monkeypatch.setattr("workbench.execution.sessions.hangs._TIMES_LONGER_AT_WORK", 7)
    monkeypatch.setattr("workbench.execution.sessions.hangs._LOOKS", 4)
    code = f"import subprocess, time\nprint(flush=True)\ninput()\n{FOREVER[does]}"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdin=-1, stdout=-1, bufsize=0) as process:
        try:
            process.stdout.readline()
            patience = Patience(SimpleNamespace(pid=process.pid, printed=0), LIMIT, may_be_compiling=may_be_compiling)
            process.stdin.write(b"\n")
            began = time.monotonic()
            while not patience.is_over(waited := time.monotonic() - began):
                time.sleep(0.01)
        finally:
            process.kill()

    assert waited >= least_limits * LIMIT
    assert (not patience.doubt) == is_a_hang
