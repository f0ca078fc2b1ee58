import os
import types

import pytest

from workbench.environment import host
from workbench.environment.releases.cache import CachedEnvironment
from workbench.results.errors import UnavailableError
from workbench.sweeps.locks import folder_lock


def test_windows_is_sent_to_wsl_before_anything_else_fails(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "os", types.SimpleNamespace(name="nt"))
    monkeypatch.delattr(os, "getuid")

    with pytest.raises(UnavailableError, match="WSL"), folder_lock(tmp_path):
        pass
    with pytest.raises(UnavailableError, match="WSL"):
        CachedEnvironment.of(None)
