import json
import re
import shlex
import zipfile

import pytest
import torch

from tests.plots import builders
from tests.results.sweep_builders import built_sweep
from workbench.report.export import export, exported_files
from workbench.report.files import write_reports
from workbench.results import records as r
from workbench.results.errors import InputError
from workbench.results.investigation import load, store_of
from workbench.results.words import TOKENS_QUESTION


def test_a_zip_holds_what_was_listed_and_opens_again(tmp_path):
    inv = builders.located(tmp_path / "run")
    (inv.folder / "repro.py").write_text("open('/home/someone/secret')")
    (inv.folder / "private.txt").write_text("not ours")
    listed = exported_files(inv, ".zip", include_data=True)

    with zipfile.ZipFile(export(inv, tmp_path / "out.zip", include_data=True)) as archive:
        assert [(i.filename, i.file_size) for i in archive.infolist()] == [(f.name, f.size) for f in listed]
        archive.extractall(tmp_path)
    again = load(tmp_path / "investigation")

    assert again.findings == inv.findings
    assert torch.equal(again.tensor(again.runs.hash[0]), inv.tensor(inv.runs.hash[0]))
    assert (again.folder / "repro.py").read_text() == builders.REPRO
    assert not (again.folder / "private.txt").exists()


def test_without_data_no_tensor_is_even_read(tmp_path):
    """Changing every stored tensor changes no byte of the export, so nothing in it comes from one."""
    inv = builders.located(tmp_path)
    before = exported_files(inv, ".zip")
    with_data = exported_files(inv, ".md", include_data=True)
    for path in tmp_path.glob("tensors/*"):
        path.unlink()
        store_of(inv).put(path.stem, torch.zeros(1, 4, 8, 8))

    assert exported_files(inv, ".zip") == before
    assert exported_files(inv, ".md", include_data=True) != with_data
    assert [file.name.removeprefix("investigation/") for file in before] == [
        "report.json", "issue.md", "repro.py", "layers.json", "report.html", "plots/depth.png", "plots/psnr.png",
        "investigation.jsonl",
    ]  # fmt: skip


def test_a_zip_without_data_can_be_reported_on(located, tmp_path):
    with zipfile.ZipFile(export(located, tmp_path / "out.zip")) as archive:
        archive.extractall(tmp_path)

    page = export(load(tmp_path / "investigation"), tmp_path / "again.html", include_data=True).read_text()
    assert re.findall('<img[^>]* alt="([^"]*)"', page) == []
    charts = re.findall('role="img" aria-label="([^":]*)', page)
    assert charts == ["PSNR by run", "Error so far", "Each operator&#39;s own error"]


def test_a_linked_tensor_stays_behind(builder, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (builder.inv.folder / "tensors").mkdir()
    (builder.inv.folder / "tensors" / "abcdef12.safetensors").symlink_to(tmp_path / "secret")

    assert [
        file.name for file in exported_files(builder.inv, ".zip", include_data=True) if "tensors" in file.name
    ] == []


def test_markdown_takes_the_title_notes_and_form(logged, tmp_path):
    text = export(logged, tmp_path / "a.MD", title="My\ntitle", notes="On a phone.", template="pytorch").read_text()

    assert text.startswith("# My title\n")
    assert "\nOn a phone.\n" in text
    assert "github.com/pytorch/pytorch/issues/new?template=bug-report.yml&title=My%20title" in text


def test_a_wrong_call_says_what_to_pass(logged, tmp_path):
    with pytest.raises(InputError, match=r"\.md, \.html, \.zip"):
        export(logged, tmp_path / "report.pdf")
    with pytest.raises(InputError, match="is a folder"):
        export(logged, tmp_path)
    with pytest.raises(InputError, match="not a str"):
        export("folder", tmp_path / "a.md")
    assert list(tmp_path.iterdir()) == []


def test_a_title_and_notes_outlast_the_rewriting_of_an_opened_zip(located, tmp_path):
    zipfile.ZipFile(export(located, tmp_path / "r.zip", title="Mine", notes="On Tuesdays")).extractall(tmp_path)
    folder = tmp_path / "investigation"
    for _ in range(2):
        data = json.loads((folder / "report.json").read_text(encoding="utf-8"))
        assert (data["title"], data["notes"]) == ("Mine", "On Tuesdays")
        assert all("On Tuesdays" in (folder / name).read_text(encoding="utf-8") for name in ("issue.md", "report.html"))
        write_reports(load(folder))


def everything(inv, **options):
    return b"".join(file.content for file in exported_files(inv, ".zip", **options)).decode(errors="replace")


@pytest.mark.parametrize("new", ["On Fridays", ""])
def test_remarks_that_are_replaced_or_cleared_are_gone(builder, new):
    inv = builder.add(r.Remarks("Codename Heron", "On Tuesdays"))

    assert "On Tuesdays" in everything(inv)
    again = everything(inv, title=new, notes=new)
    assert "Tuesdays" not in again and "Heron" not in again and new in again


@pytest.mark.parametrize(
    ("name", "value"),
    [("prompt", 'Zebra\'s "lab" result\nis in'), ("prompt", "Zebra"), ("story", "the Zebra"), ("ids", [7177, 3])],
)
def test_a_setting_that_is_an_input_stays_out_and_so_does_what_the_model_wrote(tmp_path, name, value):
    command = shlex.join(["workbench", "investigate", "m.py:f", "--set", f"{name}={value}", "--set", "attention=eager"])
    settings = {name: value, "attention": "eager"}
    inv = builders.Builder(
        tmp_path, settings=settings, command=command, notes=(f"It reads {value!r}.",)[: name != "ids"]
    )
    picks = {"step": 0, "status": "ok", "error": 1e-7, "floor": 1e-7, "reference_picks": "Okapi", "differs": False}
    inv = inv.add(
        r.Hypothesis(builders.BACKEND, "model", "sequence", TOKENS_QUESTION, "ruled out", 'Both pick "Okapi\'s".'),
        r.Table("by-step", builders.BACKEND, "model", (picks,)),
    )

    shared = everything(inv)
    assert not re.search(r"Zebra|Okapi|7177, ", shared) and "--set attention=eager" in shared
    assert re.search("Zebra|7177, ", everything(inv, include_data=True))


def test_a_sweep_over_prompts_is_exported_with_numbers_for_them(tmp_path):
    sweep = built_sweep(tmp_path / "s", {"prompt": ["Zebra", "an Okapi, running"]}, lambda prompt: prompt == "Zebra")

    for suffix in ("md", "html", "csv", "json"):
        assert not re.search("Zebra|Okapi", export(sweep, tmp_path / f"a.{suffix}").read_text())
    assert "<prompt 2>" in (tmp_path / "a.csv").read_text()
    assert "Okapi" in export(sweep, tmp_path / "a.csv", include_data=True).read_text()
