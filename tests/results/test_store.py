import contextlib
import json
import math
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.report.files import write_reports
from workbench.report.sweeps.files import write_sweep_reports
from workbench.results.records import Opened, Run
from workbench.results.store import Store, log_line

FORMAT_1 = Path(__file__).parent / "format-1"
FORMAT_1_SWEEP = FORMAT_1.with_name("format-1-sweep")
OPENED = Opened("NaN", "2026-01-01T00:00:00+00:00", "0", ("cpu",), ("cpu",), ("model",))


def run(number, **figures):
    return Run("cpu", number, 0, number, 0, "model", "output", "ok", **figures)


@pytest.fixture
def store(tmp_path):
    store = Store.create(tmp_path / "saved")
    store.append(OPENED)
    return store


def test_an_investigation_of_format_1_always_opens_whole(tmp_path):
    inv = wb.load(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    write_reports(inv)

    assert (inv.verdict, len(inv.runs), inv.culprit.op, inv.culprit.proven) == (
        "faulty",
        6,
        "aten.avg_pool2d.default",
        True,
    )
    assert inv.tensor(inv.runs.hash[0]).shape == (1, 2, 4, 4)
    assert inv.table("layers").suspect.tolist() == [False, True, False]
    assert "divisor_override" in json.loads((inv.folder / "report.json").read_text())["trigger"]
    assert "F.avg_pool2d" in (inv.folder / "repro.py").read_text()
    assert wb.rerun(inv, "cpu", runs=1, out=tmp_path / "again", progress=False).verdict == "healthy"


def test_a_sweep_of_format_1_always_opens_whole(tmp_path):
    sweep = wb.load(shutil.copytree(FORMAT_1_SWEEP, tmp_path / "copy"))
    write_sweep_reports(sweep)

    assert sweep.verdict == "faulty"
    assert sweep.trigger.startswith("(dtype == 'float16' and scale_dtype != 'float16') or ")
    assert sweep.points.verdict.value_counts().to_dict() == {"faulty": 3, "healthy": 3}
    assert len((sweep.folder / "sweep.csv").read_text().splitlines()) == 7


def test_non_finite_figures_survive_in_strict_json_and_text_stays_text(store):
    store.append(run(0, psnr=math.inf, detail="Infinity"))
    for line in store.log.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    row = wb.load(store.folder).runs.iloc[0]
    assert (row.psnr, math.isnan(row.cosine), row.detail) == (math.inf, True, "Infinity")


def test_a_log_cut_anywhere_opens_with_every_whole_run_and_can_grow_again(store):
    start = store.log.stat().st_size
    for number in range(2):
        store.append(run(number))
    whole = store.log.read_bytes()
    for end in range(start, len(whole), 37):
        store.log.write_bytes(whole[:end])
        finished = whole[start : end + 1].count(b"\n")
        assert len(wb.load(store.folder).runs) == finished
        store.append(run(9))
        assert wb.load(store.folder).runs.run.tolist() == [*range(finished), 9]


def test_a_discarded_store_takes_away_only_what_it_made(tmp_path):
    (tmp_path / "mine/tensors").mkdir(parents=True)
    (tmp_path / "mine/notes.txt").write_text("Mine.")
    before = sorted(tmp_path.rglob("*"))
    for folder in ("mine", "new/deep"):
        store = Store.create(tmp_path / folder)
        store.put("0123abcd", torch.ones(2))
        store.discard()

    assert sorted(tmp_path.rglob("*")) == before


def test_a_full_disk_is_a_clear_error_and_loses_nothing_finished(store):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    saved, room = 0, store.log.stat().st_size + int(6.5 * len(log_line(run(0))))  # It ends in the middle of a line.
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        with pytest.raises(wb.UnavailableError, match="What was finished is kept"):
            store.put("ab" * 16, torch.zeros(5000))
        with pytest.raises(wb.UnavailableError, match="What was finished is kept"):
            while True:
                store.append(run(saved))
                saved += 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(wb.load(store.folder).runs) == saved > 3
    assert not list((store.folder / "tensors").iterdir())


def test_a_folder_reads_nothing_outside_itself(store, tmp_path):
    other = Store.create(tmp_path / "private")
    other.put("ab" * 16, torch.ones(2))
    (store.folder / "tensors").symlink_to(other.folder / "tensors")
    for name, words in (("ab" * 16, "leads out of its folder"), ("../../private/tensors/x", "not a tensor's hash")):
        with pytest.raises(wb.InputError, match=words):
            wb.load(store.folder).tensor(name)


def test_a_sweep_opens_no_point_outside_itself(tmp_path):
    log = Path(shutil.copytree(FORMAT_1_SWEEP, tmp_path / "copy"), "sweep.jsonl")
    log.write_text(re.sub('"folder": "[^"]*"', '"folder": "points/1"', log.read_text()))
    (log.parent / "points").mkdir()
    (log.parent / "points" / "1").symlink_to(FORMAT_1)
    with pytest.raises(wb.InputError, match="leads out of its folder"):
        wb.load(log.parent).open(dtype="float16", scale_dtype="float16")


def test_a_pipe_in_the_place_of_a_tensor_is_refused(store):
    (store.folder / "tensors").mkdir()
    os.mkfifo(store.folder / "tensors" / f"{'ab' * 16}.safetensors")
    with pytest.raises(wb.InputError, match="holds no tensor"):
        wb.load(store.folder).tensor("ab" * 16)


def test_a_saved_spec_or_case_file_is_not_run_unasked(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    header, first, *rest = (folder / "investigation.jsonl").read_text().splitlines()
    for change, words in (
        ({"source": "linear-8da4w", "specs": [f"cpu,plugin={tmp_path}/evil.py"]}, "not run unasked"),
        ({"source": f"{tmp_path}/evil.py:build"}, "none is loaded unasked"),
    ):
        (folder / "investigation.jsonl").write_text(
            "\n".join([header, json.dumps({**json.loads(first), **change}), *rest, ""])
        )
        with pytest.raises(wb.InputError, match=words):
            wb.probe(folder, "locate", progress=False)
    log = folder / "investigation.jsonl"
    log.write_text(log.read_text().replace('["aten.avg_pool2d.default"', '["aten.from_file.default"'))
    with pytest.raises(wb.InputError, match="no plain arithmetic"):
        wb.rerun(folder, "cpu", progress=False)
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_asks_for_an_upgrade(store):
    store.log.write_text('{"format": 2}\n')
    with pytest.raises(wb.InputError, match="Upgrade numerics-workbench"):
        wb.load(store.folder)


@pytest.mark.parametrize(("old", "new"), [(b"\n", b"\r"), (b'"format": 1', b'"format": "1"')])
def test_a_rewritten_log_is_called_damaged_and_not_unfinished_or_newer(store, old, new):
    store.log.write_bytes(store.log.read_bytes().replace(old, new))
    with pytest.raises(wb.InputError, match=r"Line 1 .* is damaged"):
        wb.load(store.folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"samples": "1"}, r"Expected `int`, got `str` - at `\$.samples`"),
        ({"samples": True}, "Expected `int`, got `bool`"),
        ({"name": {"$float": "NaN"}}, "Expected `str`, got `float`"),
        ({"settings": {"x": json.loads("[" * 40 + "]" * 40)}}, "nest more than 32 deep"),
    ],
)
def test_a_field_of_the_wrong_type_or_depth_is_refused(store, change, words):
    header, first = store.log.read_text().splitlines()
    store.log.write_text(f"{header}\n{json.dumps(json.loads(first) | change)}\n")
    with pytest.raises(wb.InputError, match=f"Line 2 .* is damaged .*{words}"):
        wb.load(store.folder)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["$float", "op", "x"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(data=st.data())
def test_a_damaged_log_gives_its_reports_or_is_refused_clearly(tmp_path, monkeypatch, data):
    monkeypatch.setattr("workbench.report.files.drawings", lambda *_, **__: [])
    events = [json.loads(line) for line in (FORMAT_1 / "investigation.jsonl").read_text().splitlines()]
    event = events[data.draw(st.integers(0, len(events) - 1))]
    event[data.draw(st.sampled_from(sorted(event)))] = data.draw(JSON)
    (tmp_path / "investigation.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    with contextlib.suppress(wb.InputError):
        inv = wb.load(tmp_path)
        assert inv.verdict in ("faulty", "inconclusive")
        assert len(inv.runs) == 6
        write_reports(inv)


SAVING_UNTIL_KILLED = """
import itertools, json, os, signal, sys, time, torch, safetensors.torch
from pathlib import Path
from workbench.results.records import Run
from workbench.results.store import Store, write_whole, log_line

for folder, delay in json.loads(sys.argv[1]):
    store, (heard, said) = Store(Path(folder)), os.pipe()
    if (child := os.fork()) == 0:
        for number in itertools.count():
            store.put(name := f"{number:032x}", torch.full((50_000,), float(number)))
            store.append(Run("cpu", number, 0, number, 0, "model", "output", "ok", hash=name, detail="x" * 100_000))
            os.write(said, b".")
            write_whole(store.folder / "report.json", json.dumps([number] * 10_000))
    os.read(heard, 1)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    os.close(said)
    os.wait()
    print(1 + len(os.read(heard, 1 << 16)))
"""


def test_kills_at_random_points_of_saving_lose_no_finished_run(tmp_path):
    chance, stores = random.Random(0), [Store.create(tmp_path / str(index)) for index in range(30)]
    for store in stores:
        store.append(OPENED)
    kills = json.dumps([(str(store.folder), chance.uniform(0, 0.02)) for store in stores])

    finished = subprocess.check_output([sys.executable, "-c", SAVING_UNTIL_KILLED, kills]).split()

    for store, count in zip(stores, map(int, finished), strict=True):
        inv = wb.load(store.folder)
        assert inv.runs.run.tolist() in (list(range(count)), list(range(count + 1)))
        assert all(inv.tensor(row.hash).eq(row.run).all() for row in inv.runs.itertuples())
        for report in store.folder.glob("report.json"):
            assert len(json.loads(report.read_text())) == 10_000


def test_a_killed_investigation_opens_with_its_runs_and_leaves_no_worker(tmp_path):
    code = "import torch, workbench as wb; wb.investigate(torch.nn.Tanh(), (torch.randn(9),), runs=10**6, out='o')"
    process = subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.DEVNULL)
    log = tmp_path / "o" / "investigation.jsonl"
    while process.poll() is None and (not log.exists() or log.read_bytes().count(b'"Run"') < 20):
        time.sleep(0.05)
    descendants = psutil.Process(process.pid).children(recursive=True)
    helpers = [child for child in descendants if "launcher.py" in " ".join(child.cmdline())]
    process.kill()
    process.wait()

    inv = wb.load(tmp_path / "o")
    assert inv.verdict == "inconclusive"
    assert inv.runs.run.tolist() == list(range(len(inv.runs)))
    assert len(inv.runs) >= 19
    assert len(helpers) >= 2
    _, alive = psutil.wait_procs(helpers, timeout=10)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
