import pytest
from packaging.version import Version

import workbench as wb
from tests.environment.releases.toy_index import provide_toy
from workbench.environment.releases.index import newest, oldest_supported, published


def go_on():
    pass


def test_lists_releases_newest_first_without_pre_releases(index):
    index.publish("toy", "1.3.0rc1", "2026-06-01")

    assert list(map(str, published("toy", go_on))) == ["1.2.1", "1.2.0", "1.1.0", "1.0.0"]
    assert not index.downloads


def test_lists_only_the_releases_that_the_workbench_supports(index):
    index.publish("torch", "2.9.1", "2025-11-01")

    assert oldest_supported("torch") == Version("2.10")
    assert list(map(str, published("torch", go_on))) == ["2.13.0", "2.12.0", "2.11.0"]


def test_a_release_that_dropped_this_python_is_still_the_newest(index):
    index.publish("toy", "2.0.0", "2026-06-01", python=">=3.40")

    assert newest("toy", go_on) == Version("2.0.0")
    with pytest.raises(wb.UnavailableError, match=r"toy 2\.0\.0 cannot be installed for Python 3\."):
        provide_toy("2.0.0")


def test_an_unknown_release_names_the_near_ones(index):
    with pytest.raises(wb.InputError, match=r"no release 1\.1\.5\. The nearest are 1\.0\.0, 1\.1\.0, 1\.2\.0, 1\.2\.1"):
        provide_toy("1.1.5")


def test_without_a_network_only_a_cached_release_works(index):
    folder = provide_toy("1.1.0").folder
    assert newest("toy", go_on) == Version("1.2.1")
    index.down = True

    assert provide_toy("1.1.0").folder == folder
    with pytest.raises(wb.UnavailableError, match="newest release of toy cannot be known"):
        newest("toy", go_on)
    with pytest.raises(wb.UnavailableError, match=r"toy 1\.0\.0 could not be downloaded.*Check the network"):
        provide_toy("1.0.0")


def test_takes_the_index_from_pips_settings_when_uv_has_none(index, tmp_path, monkeypatch):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    (tmp_path / "pip.conf").write_text(f"[install]\nindex-url = {index.url}\nextra-index-url = {index.url}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    index.publish("toy", "1.5.0", "2026-06-01")
    index.files.pop()  # in the folder only
    index.publish("toy", "1.4.0", "2026-06-01")
    (tmp_path / "wheels" / "toy-1.4.0-py3-none-any.whl").unlink()  # on the index only

    assert list(map(str, published("toy", go_on)))[:2] == ["1.5.0", "1.4.0"]


def test_ignores_uvs_settings_in_the_working_folder(index, tmp_path, monkeypatch):
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "uv.toml").write_text("no-index = true\n")

    assert newest("toy", go_on) == Version("1.2.1")


@pytest.mark.parametrize(("uvs", "found"), [('link-mode = "copy"', "1.5.0"), ('[pip]\nindex-url = "{}"', "1.2.1")])
def test_pips_relative_folder_is_used_unless_uvs_file_names_an_index(index, tmp_path, monkeypatch, uvs, found):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "uv.toml").write_text(uvs.format(index.url))
    for name, value in {"UV_CONFIG_FILE": "uv.toml", "PIP_FIND_LINKS": "wheels", "PIP_INDEX_URL": index.url}.items():
        monkeypatch.setenv(name, value)
    index.publish("toy", "1.5.0", "2026-06-01")
    index.files.pop()  # in the folder only

    assert newest("toy", go_on) == Version(found)
