import contextlib
import json
import math

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.readers.recordings.read import read_recording
from workbench.results.errors import InputError

VAE = {name: [((1, 4), torch.float32)] for name in ("encoder", "latents", "decoder")}
LATENTS = {"min": -21.5, "max": 18.25, "mean": 0.75, "std": 5.5}
ALIVE = {"min": -1.0625, "max": 0.9375, "mean": -0.125, "std": 0.5}
DEAD = {"min": 0.0, "max": 0.0, "mean": 0.0, "std": 0.0}
WANTED = [(0, "latents", LATENTS), (0, "decoder", ALIVE), (1, "latents", LATENTS), (1, "decoder", DEAD)]
FRAME = pd.DataFrame([{"run": run, "stage": stage, **values} for run, stage, values in WANTED])
PAIRS = "min={min} max={max} mean={mean} std={std}"


@pytest.fixture
def read(tmp_path):
    def read(text, expected=VAE, name="app.log", encoding="utf-8", **options):
        (tmp_path / name).write_text(text, encoding=encoding)
        return read_recording(tmp_path / name, expected=expected, **options)

    return read


def log(form):
    return "".join(form.format(run=run, stage=stage, short=stage[:3], **values) + "\n" for run, stage, values in WANTED)


def summary(recording):
    return [(run.run, run.stage, run.statistics) for run in recording.runs]


@pytest.mark.parametrize(
    "form",
    [
        "{stage}: " + PAIRS,
        "{stage} done in 1{run}.5 ms: " + PAIRS,
        "INF 4242 {stage}: " + PAIRS,
        "Printing min, max, mean, std\n{stage}: " + PAIRS,
        "10-22 14:03:1{run}.123  4242  4250 D VaeDemo : {stage} stats " + PAIRS,
        "D/VaeDecoder( 4242): [{short}] min={min},max={max},mean={mean},std={std}",
        "2025-10-22 14:03:1{run}.123  4242-4250  VAE  com.example.decoder  I  {stage} -> " + PAIRS,
        "I 00:00:0{run}.001 executorch:main.cpp:85] {stage} output shape=[1, 4] " + PAIRS + " took 1{run}ms",
        "run {run} | {stage} | Min: {min:.4e} | Max: {max:.4e} | Avg: {mean} | Std Dev: {std}",
        "=== Run {run} ===\n{stage} min {min} max {max} mean {mean} std {std}",
        "{stage}:\n  min = {min}\n  max = {max}\n  mean = {mean}\n  std = {std}",
        "{stage} min/max/mean/std = {min}/{max}/{mean}/{std}",
        "{stage} range=[{min}, {max}] mean=tensor({mean}) stddev={std}f",
        "{stage}_min={min} {stage}_max={max} {stage}_mean={mean} {stage}_std={std}",
        '{{"min": {min}, "max": {max}, "mean": {mean}, "std": {std}, "stage": "{stage}", "run": {run}}}',
    ],
)
def test_log_lines_are_read_in_the_usual_forms(read, form):
    assert summary(read(log(form))) == WANTED


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_csv(),
        FRAME.to_csv(index=False, sep=";", decimal=","),
        FRAME.to_csv(index=False, sep="\t"),
        FRAME.to_string(),
        FRAME.drop(columns="run").rename(columns={"stage": "what", "std": "Std Dev"}).to_csv(index=False),
        FRAME.drop(columns="run").set_index("stage").T.to_csv(),
        "Pixel 8, first try\n\n" + FRAME.to_csv(index=False) + "Total,,1,2,3,4\n",
        "| run | stage | min | max | mean | std |\n|--:|---|---|---|---|---|\n"
        + log("| {run} | {stage} | {min} | {max} | {mean} | {std} |"),
        FRAME.pivot(index="run", columns="stage")
        .pipe(lambda f: f.set_axis([f"{b}_{a}" for a, b in f], axis=1))
        .to_csv(),
    ],
)
def test_tables_are_read_in_the_usual_forms(read, text):
    assert summary(read(text, name="stats.csv")) == WANTED


def test_a_json_list_is_read(read):
    assert summary(read(json.dumps(FRAME.to_dict("records"), indent=2), name="stats.json")) == WANTED


def test_a_windows_log_from_a_german_phone_is_read(read):
    text = log("{stage}: " + PAIRS).replace(".", ",").replace("\n", "\r\n")
    assert summary(read(text, encoding="utf-16")) == WANTED


def test_several_stages_may_share_a_line(read):
    assert summary(read("run 4: enc min=1 max=2 | dec min=3 max=4")) == [
        (4, "encoder", {"min": 1, "max": 2}),
        (4, "decoder", {"min": 3, "max": 4}),
    ]


def test_a_run_is_named_by_its_line_and_says_how_it_was_rounded(read):
    (run,) = read("starting\n\nmin=-1.062 max=Infinity mean=NaN std=-nan(ind) nans=3").runs

    assert (run.stage, run.name, run.outputs, run.rounding) == ("decoder", "app.log, line 3", None, 0.0005)
    assert str(run.statistics) == str(
        {"min": -1.062, "max": math.inf, "mean": math.nan, "std": math.nan, "nan_count": 3.0}
    )


def test_other_programs_lines_and_the_inputs_statistics_are_left_out(read):
    noise = (
        "D/EGL_emulation( 77): app_time_stats: avg=16.50ms min=3.21ms max=40.10ms count=60\n"
        "I/Thermal( 12): skin min=30 max=41\n"
        "D/Vae( 42): input min=-1 max=1 mean=0.1 std=0.6\n"
    )
    recording = read(log(noise + "D/Vae( 42): {stage} " + PAIRS))

    assert summary(recording) == WANTED
    assert recording.notes == (
        "Logged by other programs, and not read: Thermal.",
        "Taken for inputs, and not read: input.",
    )


def test_a_line_called_output_is_of_the_last_stage(read):
    assert summary(read(log("{stage} " + PAIRS).replace("decoder", "output"))) == WANTED


def test_labels_are_the_stages_when_there_is_no_case(read):
    assert summary(read(log("[{run}] {stage} " + PAIRS), expected=None)) == WANTED


def test_a_missing_line_does_not_shift_later_runs(read):
    recording = read("enc min=1 max=2\nenc min=1 max=2\ndec min=0 max=0\n")
    assert [(run.run, run.stage) for run in recording.runs] == [(0, "encoder"), (1, "encoder"), (1, "decoder")]


def test_logs_of_several_launches_are_counted_through(tmp_path):
    for launch in (10, 2):
        (tmp_path / f"launch{launch}.log").write_text(f"run 1 min=0 max={launch}\nrun 2 min=0 max={launch}\n")

    runs = read_recording(tmp_path, expected=VAE).runs

    assert [(run.run, run.statistics["max"]) for run in runs] == [(0, 2), (1, 2), (2, 10), (3, 10)]


def test_values_under_a_heading_with_statistics_are_a_tensor(read):
    (run,) = read("# min=1 max=4\n1\n2\n3\n4\n", name="run1.txt").runs
    assert (run.outputs[0].tolist(), run.statistics) == ([[1, 2, 3, 4]], None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("encoder min=1 max=2\nz min=1 max=2\nimg min=0 max=0", "which stage these labels mean: z, img"),
        ("encoder mu min=1 max=2\nencoder logvar min=3 max=4", "Several labels could be the output of encoder"),
        ("min=1,234 max=2,345", "line 1: the comma in '1,234' could mark decimals or thousands"),
        ("min=1 max=2 mean=1.5\nmin=1 max=2 mean=1.2.3", "line 2: cannot read the number in 'mean=1.2.3'"),
        ("run,min,max\n1,0,1\n2,,1", "line 3: an empty cell is not a number"),
        ("run,min,max\n1,0,5,1,5", "line 2 has 5 cells, but the header has 3"),
        ("device,min,max\na,0,1\nb,0,0", "line 3: the device changes"),
        ("run,min,max\n1,-20,20\n1,-1,1", "lines 2 and 3 are both of run 1 of decoder"),
        ("min=0 max=1 nans=nan", "line 1: nan_count is nan"),
        ("the app crashed", "Found no statistics"),
    ],
)
def test_an_ambiguous_text_stops_with_the_line_and_the_fix(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_stage_picks_one_stage_from_among_unknown_labels(read):
    recording = read("decoder min=0 max=0\nz min=1 max=2\nmu min=1 max=2", stage="decoder")
    assert summary(recording) == [(0, "decoder", {"min": 0, "max": 0})]


PIECES = ["min", "max", "mean", "std", "run", "stage", "decoder", "nan", "inf", "range", "1", "0.5", "e999", "-", "é"]
PIECES += [*'=:,;./|[]()#" \t\n\n', "min=1 max=2", "run,min,max\n", "min 1 2\n", "D/x: ", "²", "ı"]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(PIECES), max_size=30).map("".join),
    st.sampled_from([".log", ".csv", ".json"]),
    st.sampled_from([VAE, None]),
)
def test_any_text_is_read_or_refused(tmp_path_factory, text, suffix, expected):
    path = tmp_path_factory.getbasetemp() / f"fuzz{suffix}"
    path.write_text(text, encoding="utf-8")
    with contextlib.suppress(InputError):
        runs = list(read_recording(path, expected=expected).runs)
        assert runs and all((run.outputs is None) != (run.statistics is None) for run in runs)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(), min_size=4, max_size=4), st.sampled_from([" ", ",", ", ", "; "]))
def test_any_figures_survive_a_log(tmp_path_factory, values, separator):
    path, wanted = tmp_path_factory.getbasetemp() / "figures.log", dict(zip(ALIVE, values, strict=True))
    path.write_text(separator.join(f"{name}={value}" for name, value in wanted.items()))
    (run,) = read_recording(path, expected=None).runs
    assert str(run.statistics) == str(wanted)


def by_run():
    return [{"run": run, **{stage: values for own, stage, values in WANTED if own == run}} for run in (0, 1)]


@pytest.mark.parametrize(
    ("name", "objects", "prefix"),
    [
        ("stats.jsonl", FRAME.to_dict("records"), ""),
        ("app.log", [{**values, "name": stage} for _, stage, values in WANTED], ""),
        ("app.log", FRAME.to_dict("records"), "03-01 12:00:00.123  4242  4243 I App: "),
        ("stats.jsonl", by_run(), ""),
        ("app.log", [{"runs": by_run()}], ""),
    ],
)
def test_indented_json_in_a_log_is_read(read, name, objects, prefix):
    lines = [line for each in objects for line in json.dumps(each, indent=2, sort_keys=name == "app.log").splitlines()]
    noise = "03-01 12:00:00.124  77  78 D Other: tick\n" if prefix else ""
    found = summary(read("".join(f"{prefix}{line}\n{noise}" for line in lines), name=name))

    assert sorted(found, key=lambda run: run[:2]) == sorted(WANTED, key=lambda run: run[:2])
