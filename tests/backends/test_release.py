from importlib.metadata import version

import pytest
from packaging.version import Version

import workbench as wb
from workbench.backends.release import without_latest
from workbench.backends.spec import labels, parse_spec


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cpu,release=2.13.0,python=python3", "python= names an environment"),
        ("executorch,release=1.4.1,runner=true", "a runner is built from one release"),
        ("recorded,path=dumps,release=1.4.1", "names no package"),
        ("inductor,release=2.9.1", r"older than the workbench supports\. Use torch 2\.10 or later"),
        ("executorch-xnnpack,release=newest", "is no release of executorch"),
        ("cpu,release=../2.13.0", "is no release of torch"),
    ],
)
def test_a_release_that_cannot_be_meant_is_refused(spec, message):
    with pytest.raises(wb.InputError, match=message):
        parse_spec(spec)


def test_a_number_is_refused_since_it_loses_a_zero():
    assert str(parse_spec("cpu,release=2.10")) == "cpu,release=2.10.0"
    with pytest.raises(wb.InputError, match=r"release=2\.1 is not text"):
        parse_spec("cpu", {"release": 2.10})


def test_latest_becomes_the_number_that_it_means(monkeypatch):
    monkeypatch.setattr("workbench.environment.releases.index.newest", lambda package, check: Version("7.1.0"))

    assert labels([parse_spec("vulkan,release=latest")]) == ["vulkan,release=7.1.0"]
    assert without_latest("inductor, release = latest,on=cpu") == "inductor,release=7.1.0,on=cpu"


@pytest.mark.parametrize(
    ("name", "package"),
    [("cpu", "torch"), ("inductor", "torch"), ("executorch-xnnpack", "executorch"), ("vulkan", "onnxruntime")],
)
def test_the_release_is_of_the_backends_own_engine(name, package):
    assert str(parse_spec(f"{name},release=99.0.1").release) == f"{package} 99.0.1"
    assert parse_spec(f"{name},release=99.0.1").get("python").endswith("/bin/python")
    assert parse_spec(name, {"release": Version(version(package)).public}).get("python") is None
