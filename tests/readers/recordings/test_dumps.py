import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from workbench.readers.recordings.read import read_recording
from workbench.results.errors import InputError

SHAPE = (1, 3, 2, 4)
ONE = {"model": [(SHAPE, torch.float32)]}
TWO = {"model": [(SHAPE, torch.float32), ((2,), torch.int64)]}
VAE = {name: [(SHAPE, torch.float32)] for name in ("encoder", "latents", "decoder")}


def output(first=0.0):
    return torch.arange(24.0).view(SHAPE) / 8 + first


def save(path, tensor):
    path.parent.mkdir(parents=True, exist_ok=True)
    {
        ".bin": lambda: tensor.flatten().view(torch.uint8).numpy().tofile(path),
        ".npy": lambda: np.save(path, tensor.numpy()),
        ".npz": lambda: np.savez_compressed(path, tensor.numpy()),
        ".safetensors": lambda: save_file({"y": tensor}, path),
        ".pt": lambda: torch.save(tensor, path),
        ".txt": lambda: np.savetxt(path, tensor.flatten().numpy()),
        ".csv": lambda: np.savetxt(path, tensor.flatten(0, 2).numpy(), delimiter=","),
        ".json": lambda: path.write_text(json.dumps(tensor.tolist())),
    }[path.suffix]()


def dump(folder, *names):
    """Each file's first value is its place among the names."""
    for place, name in enumerate(names):
        save(folder / name, output(place))
    return folder


def summary(recording):
    return [(run.run, run.stage, [tensor.flatten()[0].item() for tensor in run.outputs]) for run in recording.runs]


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".npz", ".safetensors", ".pt", ".txt", ".csv", ".json"])
def test_every_format_gives_the_saved_values_with_run2_before_run10(tmp_path, suffix):
    runs = list(read_recording(dump(tmp_path, f"run10{suffix}", f"run2{suffix}"), expected=ONE).runs)

    assert [(run.run, run.name, run.statistics) for run in runs] == [
        (2, f"run2{suffix}", None),
        (10, f"run10{suffix}", None),
    ]
    torch.testing.assert_close([run.outputs for run in runs], [(output(1),), (output(0),)], rtol=0, atol=0)


@pytest.mark.parametrize(
    "layout",
    ["{stage}/run{n}.bin", "{stage}_{n}.bin", "run{n}/{stage}.bin", "run{n}_{short}Out.npy", "{stage}{n}-0.bin"],
)
def test_stages_are_found_in_folders_and_names(tmp_path, layout):
    names = [layout.format(stage=stage, short=stage[:3], n=n) for stage in ("decoder", "encoder") for n in (1, 2)]

    recording = read_recording(dump(tmp_path, *names), expected=VAE)

    assert summary(recording) == [(1, "encoder", [2]), (1, "decoder", [0]), (2, "encoder", [3]), (2, "decoder", [1])]
    assert recording.stages == ("encoder", "decoder")


def test_files_that_name_no_stage_are_of_the_last_or_the_given_one(tmp_path):
    dump(tmp_path, "run1.bin")
    assert summary(read_recording(tmp_path, expected=VAE)) == [(1, "decoder", [0])]
    assert summary(read_recording(tmp_path, expected=VAE, stage="latents")) == [(1, "latents", [0])]
    with pytest.raises(InputError, match="Did you mean decoder"):
        read_recording(tmp_path, expected=VAE, stage="decodr")


@pytest.mark.parametrize("layout", ["run{n}-{i}.bin", "run{n}/out-{i}.bin", "run{n}_output{i}.npy"])
def test_numbered_outputs_join_into_one_run(tmp_path, layout):
    for n in (0, 1):
        save(tmp_path / layout.format(n=n, i=0), output(n))
        save(tmp_path / layout.format(n=n, i=1), torch.tensor([7 + n, 0]))

    assert summary(read_recording(tmp_path, expected=TWO)) == [(0, "model", [0, 7]), (1, "model", [1, 8])]
    (tmp_path / layout.format(n=1, i=1)).unlink()
    with pytest.raises(InputError, match="but the model gives 2"):
        read_recording(tmp_path, expected=TWO)


def test_executor_runners_names_are_not_guessed_without_a_case(tmp_path):
    dump(tmp_path, "out-0.bin", "out-1.bin")
    with pytest.raises(InputError, match="could be runs, or the outputs of one run"):
        read_recording(tmp_path, expected=None, dtype="float32")
    assert summary(read_recording(tmp_path, expected=ONE)) == [(0, "model", [0]), (1, "model", [1])]


@pytest.mark.parametrize(
    ("names", "runs"),
    [
        (["run-0.bin", "run-1.bin"], [(0, "model", [0]), (1, "model", [1])]),
        (["out_0.bin", "out_1.bin"], [(0, "model", [0]), (1, "model", [1])]),
        (["r1-0.bin", "r1-1.bin", "r2-0.bin", "r2-1.bin"], [(1, "model", [0, 1]), (2, "model", [2, 3])]),
        (["vae_a_1.npy", "vae_b_1.npy"], [(1, "a", [0]), (1, "b", [1])]),
        (["20251022_101502.npy", "20251022_101459.npy"], [(0, "model", [1]), (1, "model", [0])]),
    ],
)
def test_names_alone_are_enough_without_a_case(tmp_path, names, runs):
    assert summary(read_recording(dump(tmp_path, *names), expected=None, dtype="fp32")) == runs


def test_raw_files_without_a_case_need_a_dtype_and_may_have_a_shape(tmp_path):
    dump(tmp_path, "run1.bin")
    with pytest.raises(InputError, match="dtype is unknown"):
        read_recording(tmp_path, expected=None)
    (run,) = read_recording(tmp_path, expected=None, dtype="float32", shape="1x3x2x4").runs
    assert torch.equal(run.outputs[0], output())


def test_one_file_may_hold_the_runs_or_one_runs_outputs(tmp_path):
    save_file({"run10": output(1), "run2": output(0)}, tmp_path / "runs.safetensors")
    torch.save((output(3), torch.tensor([4, 5])), tmp_path / "one.pt")
    np.savez(tmp_path / "vague.npz", output().numpy(), output().numpy())

    assert summary(read_recording(tmp_path / "runs.safetensors", expected=None)) == [
        (2, "model", [0]),
        (10, "model", [1]),
    ]
    assert summary(read_recording(tmp_path / "one.pt", expected=TWO)) == [(0, "model", [3, 4])]
    with pytest.raises(InputError, match="could be runs, or the outputs"):
        read_recording(tmp_path / "vague.npz", expected=None)


def test_a_size_that_does_not_fit_names_the_dtype_that_would(tmp_path):
    save(tmp_path / "run1.bin", output().half())
    message = "run1.bin holds 48 bytes, but a float32 tensor of shape (1, 3, 2, 4) needs 96. The size fits float16 or"
    with pytest.raises(InputError, match=re.escape(message)):
        read_recording(tmp_path, expected=ONE)

    (run,) = read_recording(tmp_path, expected=ONE, dtype="float16").runs
    torch.testing.assert_close(run.outputs[0], output().half(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (output().permute(0, 2, 3, 1).contiguous(), "in another order"),
        (torch.cat([output()] * 5), "If it holds 5 runs"),
        (output().to(torch.uint8), "Dump the output before the app converts it"),
        (output().half(), "Runs of model do not match"),
    ],
)
def test_a_bad_last_file_is_found_before_any_run_is_read(tmp_path, tensor, message):
    save(dump(tmp_path, "run1.npy") / "run2.npy", tensor)
    with pytest.raises(InputError, match=message):
        read_recording(tmp_path, expected=ONE)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["run1.bin", "expected.bin"], "not named alike"),
        (["run1.bin", "run1.npy"], "have the same number"),
        (["encoder_to_decoder_1.bin"], "names several stages"),
        (["sample1_run1.bin", "sample1_run2.bin", "sample2_run1.bin"], "runs of one sample"),
        ([], "Found no outputs"),
    ],
)
def test_ambiguous_names_stop_with_the_fix(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        read_recording(dump(tmp_path, *names), expected=VAE)


def test_inputs_and_remarks_are_not_taken_for_runs_and_the_notes_say_so(tmp_path):
    dump(tmp_path, "run1.bin", "input.bin", "decoder_input_1.bin")
    for name in ("logcat.txt", "screen.png", ".DS_Store", "._run1.bin"):
        (tmp_path / name).write_text("x")

    recording = read_recording(tmp_path, expected=VAE)

    assert summary(recording) == [(1, "decoder", [0])]
    assert recording.notes == (
        "Not read: logcat.txt, screen.png.",
        "Taken for inputs, and not read: decoder_input_1.bin, input.bin.",
    )


def test_runs_are_read_only_when_reached_and_can_be_read_again(tmp_path):
    recording = read_recording(dump(tmp_path, "run1.bin", "run2.bin"), expected=ONE)
    save(tmp_path / "run2.bin", output(9))

    assert len(recording.runs) == 2
    assert summary(recording) == summary(recording) == [(1, "model", [0]), (2, "model", [9])]


@pytest.mark.parametrize(("form", "rounding"), [("%.4f", 5e-5), ("%.3e", 5e-4), ("%.5g", 5e-5), ("%.9g", 0)])
def test_text_says_how_far_printing_moved_its_values(tmp_path, form, rounding):
    values = output().sqrt()
    np.savetxt(tmp_path / "run1.txt", values.flatten().numpy(), fmt=form)
    (tmp_path / "run2.txt").write_text("0\n" * 24)

    printed, dead = read_recording(tmp_path, expected=ONE).runs

    assert printed.rounding == pytest.approx(rounding)
    assert (printed.outputs[0] - values).abs().max() <= rounding
    assert dead.rounding <= 5e-5


@pytest.mark.parametrize(("word", "rounding"), [("0", 0), ("0.0", 0), ("1", 0), ("0.000", 5e-4)])
def test_a_dead_output_is_not_excused_as_coarse_printing(tmp_path, word, rounding):
    (tmp_path / "run1.txt").write_text(f"{word}\n" * 24)
    assert [run.rounding for run in read_recording(tmp_path, expected=ONE).runs] == [rounding]


def test_facts_come_from_recording_json(tmp_path):
    facts = {"device": "Pixel\n8", "simulated": False, "options": {"force_fp16": True}, "runs": 3, "driver": None}
    (dump(tmp_path, "run1.bin") / "recording.json").write_text(json.dumps(facts))
    wanted = {"device": "Pixel 8", "options": "force_fp16=true", "runs": "3"}

    assert read_recording(tmp_path, expected=ONE).facts == wanted
    assert read_recording(tmp_path / "run1.bin", expected=ONE).facts == wanted
    (tmp_path / "recording.json").write_text('{"simulated": true}')
    assert read_recording(tmp_path, expected=ONE).facts == {"simulated": "true"}


@pytest.mark.parametrize("content", ["[1]", "{", "[" * 50_000, " " * 70_000])
def test_unreadable_facts_are_an_input_error(tmp_path, content):
    (dump(tmp_path, "run1.bin") / "recording.json").write_text(content)
    with pytest.raises(InputError, match=r"recording\.json"):
        read_recording(tmp_path, expected=ONE)


@pytest.mark.parametrize(("link", "target"), [("run2.bin", "run2.bin"), ("more", "."), ("recording.json", "x.json")])
def test_links_are_never_followed(tmp_path, link, target):
    outside, folder = dump(tmp_path / "outside", "run2.bin"), dump(tmp_path / "dump", "run1.bin")
    (folder / link).symlink_to(outside / target)
    with pytest.raises(InputError, match="is a link"):
        read_recording(folder, expected=ONE)
