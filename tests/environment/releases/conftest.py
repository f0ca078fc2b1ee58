import os
import threading

import pytest

from tests.environment.releases.toy_index import ENGINE, ToyIndex


@pytest.fixture
def index(tmp_path, monkeypatch):
    """The only index that uv can see, with empty caches."""
    (tmp_path / "wheels").mkdir()
    index = ToyIndex(tmp_path / "wheels")
    for name in ("numpy", "setuptools"):
        index.publish(name, "1.0", "2025-01-01")
    for version, day in (("2.11.0", "2026-01-01"), ("2.12.0", "2026-03-01"), ("2.13.0", "2026-05-01")):
        index.publish("torch", version, day, padding=2_000_000)
    index.publish("toy", "1.0.0", "2026-01-10", ENGINE.format(torch="2.11"), ["torch>=2.11"])
    index.publish("toy", "1.1.0", "2026-03-10", ENGINE.format(torch="2.12"), ["torch>=2.12.0a0"])
    index.publish("toy", "1.2.0", "2026-04-01", ENGINE.format(torch="2.12"))
    index.publish("toy", "1.2.1", "2026-05-10", ENGINE.format(torch="2.12"))

    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    settings = {
        "PIP_CONFIG_FILE": os.devnull,
        "UV_NO_CONFIG": "1",
        "UV_DEFAULT_INDEX": index.url,
        "UV_CACHE_DIR": tmp_path / "uv",
        "UV_HTTP_RETRIES": "0",
        "NO_PROXY": "127.0.0.1",
        "WORKBENCH_RELEASES": tmp_path / "releases",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    threading.Thread(target=index.serve_forever, args=(0.02,), daemon=True).start()
    yield index
    index.may_download.set()
    index.shutdown()
    index.server_close()
