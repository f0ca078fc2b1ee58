"""A package index of tiny wheels on this machine, and an engine in it whose "binary" fits one torch only."""

import hashlib
import http.server
import json
import os
import subprocess
import threading
import zipfile

from packaging.version import Version

from workbench.environment.releases.building import DoesNotStart, ensure_environment
from workbench.environment.releases.resolving import Release
from workbench.results.control import Control

ENGINE = "import torch\nassert torch.__version__.startswith({torch!r}), 'undefined symbol'\n"


class ToyIndex(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.files = folder, []
        self.url = f"http://127.0.0.1:{self.server_port}/simple"
        self.dated, self.down = True, False
        self.downloads = []
        self.downloading, self.may_download = threading.Event(), threading.Event()
        self.may_download.set()

    def publish(self, name, version, day, code="", requires=(), python=">=3.8", padding=0):
        file = self.folder / f"{name}-{version}-py3-none-any.whl"
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", f"Requires-Python: {python}"]
        metadata = "\n".join([*lines, *(f"Requires-Dist: {other}" for other in requires)]) + "\n"
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(file, "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}\n{code}")
            wheel.writestr(f"{name}/padding", bytes(padding))
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        file.with_name(f"{file.name}.metadata").write_text(metadata)
        hashes = {"sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
        entry = {"filename": file.name, "url": f"/{file.name}", "hashes": hashes, "core-metadata": True}
        self.files.append((name, day, {**entry, "size": file.stat().st_size, "requires-python": python}))

    def page(self, name):
        def date(day):
            return {"upload-time": f"{day}T12:00:00Z"} if self.dated else {}

        files = [{**entry, **date(day)} for package, day, entry in self.files if package == name]
        return json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": files}).encode()

    def handle_error(self, request, client_address):
        """Tests kill the installer in the middle of a reply."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        index, name = self.server, self.path.strip("/").rpartition("/")[2]
        if index.down:
            return
        if name.endswith(".whl"):
            index.downloads.append(name)
            index.downloading.set()
            index.may_download.wait(60)
        body = index.page(name) if self.path.startswith("/simple/") else (index.folder / name).read_bytes()
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def import_engine(python):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if subprocess.run([python, "-c", "import toy"], env=env, capture_output=True).returncode:
        raise DoesNotStart("undefined symbol.")


def provide_toy(version, control=None, **more):
    return ensure_environment(Release("toy", Version(version), **more), import_engine, control or Control())
