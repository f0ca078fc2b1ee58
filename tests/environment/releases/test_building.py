import subprocess
import sys
import threading
from pathlib import Path

import pytest
from packaging.version import Version

import workbench as wb
from tests.environment.releases.toy_index import ENGINE, provide_toy
from workbench.cli.main import main
from workbench.environment.releases import cache
from workbench.environment.releases.index import installed
from workbench.results.control import Control
from workbench.results.errors import Cancelled

USER = """
import sys
from tests.environment.releases.toy_index import provide_toy
print(provide_toy("1.1.0").folder, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def other_process(index):
    """Starts a process that asks for toy 1.1.0, prints its folder, and goes on using it."""
    started = []

    def start():
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        started.append(subprocess.Popen([sys.executable, "-c", USER], cwd=Path(__file__).parents[3], **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def torch_downloads(index):
    return [name.split("-")[1] for name in index.downloads if name.startswith("torch")]


@pytest.mark.parametrize("release", ["1.1.0", "1.2.0"], ids=["a lower bound", "no bound"])
def test_an_engine_gets_the_torch_of_its_own_day(index, release):
    assert provide_toy(release).contents.packages["torch"] == "2.12.0"
    assert torch_downloads(index) == ["2.12.0"]


def test_a_patch_release_that_came_after_a_newer_torch_gets_the_one_before(index):
    assert provide_toy("1.2.1").contents.packages["torch"] == "2.12.0"
    assert torch_downloads(index) == ["2.13.0", "2.12.0"]


@pytest.mark.parametrize(("release", "tried"), [("1.1.0", ["2.12.0"]), ("1.2.0", ["2.11.0", "2.12.0"])])
def test_an_index_without_dates_starts_from_the_oldest_torch_that_is_allowed(index, release, tried):
    index.dated = False

    assert provide_toy(release).contents.packages["torch"] == "2.12.0"
    assert torch_downloads(index) == tried


def test_an_engine_that_is_not_built_against_torch_gets_the_versions_that_are_here(index):
    here = Version(installed("jinja2").base_version)
    index.publish("toy", "0.9.0", "2025-06-01")
    for version in (here, f"{here.major + 1}.0"):
        index.publish("jinja2", str(version), "2026-06-01")

    environment = provide_toy("0.9.0", companions=("jinja2",), built_against_torch=False)

    assert environment.contents.packages["jinja2"] == str(here)


def test_an_environment_whose_engine_does_not_start_is_not_kept(index):
    index.publish("toy", "1.3.0", "2026-06-01", ENGINE.format(torch="9"))

    with pytest.raises(wb.UnavailableError, match=r"does not start\. With torch 2\.13\.0: .* With torch 2\.12\.0: "):
        provide_toy("1.3.0")
    assert not list(cache.root().rglob("pyvenv.cfg"))


def test_says_the_size_before_the_download_and_counts_what_has_come(index):
    events = []
    provide_toy("1.1.0", Control(lambda event: events.append((event, len(index.downloads)))))

    first, downloads = next(pair for pair in events if pair[0].total)
    assert (first.message, first.done, downloads) == (
        "installing toy 1.1.0 with torch 2.12.0 (up to 2.00MB to download)",
        0,
        0,
    )
    assert max(event.done for event, _ in events) > 2_000_000


def test_a_stop_ends_the_download_and_leaves_nothing(index):
    index.may_download.clear()
    control = Control(lambda _: index.downloading.is_set() and control.stop())

    with pytest.raises(Cancelled):
        provide_toy("1.1.0", control)
    assert not list(cache.root().rglob("pyvenv.cfg"))


def test_of_two_processes_that_ask_at_once_one_builds_and_the_other_waits(index, other_process):
    index.may_download.clear()
    first, messages = other_process(), set()
    assert index.downloading.wait(60)

    def listen(event):
        messages.add(event.message)
        index.may_download.set()

    assert str(provide_toy("1.1.0", Control(listen)).folder) == first.stdout.readline().strip()
    assert messages == {"waiting for another process that is installing toy 1.1.0"}


def test_a_killed_install_is_never_used(index, other_process):
    index.may_download.clear()
    killed = other_process()
    assert index.downloading.wait(60)
    killed.kill()
    killed.wait()

    assert list(cache.root().rglob("pyvenv.cfg"))
    assert cache.environments() == []
    threading.Timer(0.5, index.may_download.set).start()  # its installer lives on, and finishes beside the new one
    environment = provide_toy("1.1.0")
    assert subprocess.run([environment.python, "-c", "import toy"]).returncode == 0
    assert cache.environments() == [environment]


def test_the_command_lists_environments_and_removes_those_not_in_use(index, other_process, capsys):
    user = other_process()
    folder = Path(user.stdout.readline().strip())

    assert main(["releases"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split()[:2] == [folder.name, "2.12.0"]
    assert main(["releases", "--remove", "toy-1.1"]) == 2
    assert main(["releases", "--remove", "toy-1.1.0"]) == 3
    assert f"in use by process {user.pid}, and is kept" in capsys.readouterr().err
    assert folder.is_dir()

    user.kill()
    user.wait()
    assert main(["releases", "--remove", "all"]) == 0
    assert not list(cache.root().rglob("pyvenv.cfg"))


def test_a_folder_that_cannot_be_written_names_the_variable(index, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("WORKBENCH_RELEASES", str(tmp_path / "file" / "releases"))

    with pytest.raises(wb.UnavailableError, match="Set WORKBENCH_RELEASES to another folder"):
        provide_toy("1.1.0")
