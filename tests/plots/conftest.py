"""Investigations made from records. Those that no test changes are made once."""

import pytest

from tests.plots import builders


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    return builders.healthy(tmp_path_factory.mktemp("healthy"))


@pytest.fixture(scope="session")
def located(tmp_path_factory):
    return builders.located(tmp_path_factory.mktemp("located"))


@pytest.fixture(scope="session")
def autoencoder(tmp_path_factory):
    return builders.autoencoder(tmp_path_factory.mktemp("autoencoder"))


@pytest.fixture(scope="session")
def logged(tmp_path_factory):
    return builders.logged(tmp_path_factory.mktemp("logged"))


@pytest.fixture(scope="session")
def hostile(located, tmp_path_factory):
    return builders.with_text(located, tmp_path_factory.mktemp("hostile"), builders.HOSTILE)


@pytest.fixture
def builder(tmp_path):
    return builders.Builder(tmp_path / "built")
