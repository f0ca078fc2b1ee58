import json
import math

import pytest

from tests.plots import builders
from workbench import plots
from workbench.report.files import write_reports
from workbench.report.json_files import report_data
from workbench.report.render import strict_json
from workbench.results import records as r
from workbench.results.errors import InputError
from workbench.results.investigation import load
from workbench.results.store import Store

pytestmark = pytest.mark.filterwarnings("error")


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("[!.]*") if path.is_file())


def test_writes_every_file_of_a_located_fault(located, tmp_path):
    write_reports(load(located.folder), tmp_path)

    assert files(tmp_path) == [
        "issue.md", "layers.json", "plots/depth.png", "plots/error-profile.png", "plots/histogram.png",
        "plots/output.png", "plots/psnr.png", "report.html", "report.json", "repro.py",
    ]  # fmt: skip
    assert (tmp_path / "repro.py").read_text() == builders.REPRO
    layers = strict((tmp_path / "layers.json").read_text())["layers"]
    assert [(row["stage"], row["index"]) for row in layers if row["suspect"]] == [("model", 2)]


def test_json_keeps_the_contract(located, healthy):
    report = strict(strict_json(report_data(located)))

    assert (report["format"], report["verdict"], report["trigger"]) == (1, "faulty", "scale % 1 != 0")
    assert (report["culprit"]["op"], report["culprit"]["module"]) == ("aten.upsample_bilinear2d.vec", "blocks.2")
    (finding,) = report["findings"]
    assert (finding["kind"], finding["backend"], finding["stage"]) == ("wrong", "executorch-xnnpack", "model")
    (culprit,) = finding["culprits"]
    assert {**report["culprit"], "engine_op": None, "proven": True}.items() <= culprit.items()
    assert report["backends"][0]["statuses"] == {"wrong": 3}

    report = strict(strict_json(report_data(healthy)))
    assert (report["verdict"], report["culprit"], report["findings"], report["trigger"]) == ("healthy", None, [], None)


def test_json_has_nan_and_infinities_as_strings(builder):
    row = {"own_error": math.nan, "min": -math.inf}
    write_reports(builder.add(r.Table("layers", builders.BACKEND, "model", (row,))))

    (saved,) = strict((builder.inv.folder / "layers.json").read_text())["layers"]
    assert (saved["own_error"], saved["min"]) == ("NaN", "-Infinity")


def test_an_investigation_killed_before_its_first_run_is_inconclusive(builder):
    write_reports(builder.inv)

    assert files(builder.inv.folder) == ["investigation.jsonl", "issue.md", "report.html", "report.json"]
    assert strict((builder.inv.folder / "report.json").read_text())["verdict"] == "inconclusive"
    assert "has not finished" in (builder.inv.folder / "report.html").read_text()


def test_an_existing_reproducer_is_left_alone(builder):
    (builder.inv.folder / "repro.py").write_text("mine")
    write_reports(builder.add(r.Reproducer(builders.BACKEND, "model", "theirs", 1, "")))

    assert (builder.inv.folder / "repro.py").read_text() == "mine"


def test_plots_are_not_written_through_a_link(builder, tmp_path):
    (builder.inv.folder / "plots").symlink_to(tmp_path)
    with pytest.raises(InputError, match="is a link"):
        write_reports(builder.inv)


@pytest.mark.parametrize("kind", builders.ODD_PAIRS)
def test_any_output_can_be_reported(tmp_path, kind):
    write_reports(builders.one_pair(tmp_path, *builders.ODD_PAIRS[kind]))

    assert (tmp_path / "plots/output.png").exists() == (kind != "empty")
    assert "| wrong | 1 of 1 |" in (tmp_path / "issue.md").read_text()


def test_a_damaged_tensor_costs_only_its_pictures(tmp_path):
    inv = builders.healthy(tmp_path)
    for path in tmp_path.glob("tensors/*"):
        path.write_bytes(b"damaged")
    write_reports(inv)

    assert files(tmp_path / "plots") == ["psnr.png"]


def test_a_figure_that_fails_is_left_out_with_a_warning(logged, tmp_path, monkeypatch):
    monkeypatch.setattr(plots.runs, "statistics_by_run", lambda *_, **__: 1 / 0)
    with pytest.warns(RuntimeWarning, match="'Statistics by run' is left out"):
        write_reports(logged, tmp_path)

    assert files(tmp_path) == ["issue.md", "plots/status.png", "report.html", "report.json"]


def test_no_file_of_the_users_is_replaced(tmp_path):
    (tmp_path / "plots").mkdir()
    for name in ("psnr.png", "loss.png"):
        (tmp_path / "plots" / name).write_text("mine")
    inv = builders.located(tmp_path)
    for path in tmp_path.glob("tensors/*"):  # Fewer plots are quicker.
        path.unlink()
    write_reports(inv)
    ours = (tmp_path / "issue.md").read_text()
    (tmp_path / "issue.md").write_text("edited")
    inv = load(tmp_path)
    write_reports(inv)

    assert [(tmp_path / "plots" / name).read_text() for name in ("psnr.png", "loss.png")] == ["mine", "mine"]
    assert files(tmp_path / "plots") == ["depth.png", "loss.png", "psnr.new.png", "psnr.png"]
    assert [(tmp_path / name).read_text() for name in ("issue.md", "issue.1.md")] == [ours, "edited"]
    assert not list(tmp_path.glob("report.1.*"))


@pytest.mark.parametrize("name", ["layers.json", "repro_2.py", "repro_data.pt", "plots", "tensors"])
def test_a_folder_that_has_a_file_where_ours_must_go_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"already holds {name}"):
        Store.create(tmp_path)
