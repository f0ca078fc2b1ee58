import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent
PROPERTIES = {
    "ro.product.manufacturer": "Google",
    "ro.product.model": "Pixel 8",
    "ro.soc.manufacturer": "Google",
    "ro.soc.model": "Tensor G3",
    "ro.build.version.release": "14",
    "ro.build.version.sdk": "34",
    "ro.build.display.id": "AP2A",
    "ro.serialno": "PHONE1",
}
VKJSON = {
    "devices": [
        {
            "properties": {
                "deviceName": "Mali-G715",
                "apiVersion": 4206839.0,
                "deviceType": 1.0,
                "limits": {"maxImageDimension2D": 16384.0, "maxImageDimension3D": 2048.0},
            },
            "VK_KHR_driver_properties": {"driverPropertiesKHR": {"driverName": "Mali-G715", "driverInfo": "v1.r46p0"}},
            "VK_KHR_shader_float16_int8": {"shaderFloat16Int8FeaturesKHR": {"shaderFloat16": 1.0}},
            "core12": {"features": {"shaderFloat16": 0.0}},
            "16bitStorageFeatures": {"storageBuffer16BitAccess": 1.0, "uniformAndStorageBuffer16BitAccess": 0.0},
        }
    ]
}


def write_script(path, interpreter, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{interpreter}\n{text}\n")
    path.chmod(0o755)
    return path


def install_stand_in(path, source):
    return write_script(path, f"{os.path.realpath(sys.executable)} -IS", (HERE / source).read_text())


@pytest.fixture(scope="session")
def eventually():
    def eventually(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return eventually


@pytest.fixture
def runner_path(tmp_path):
    return str(install_stand_in(tmp_path / "it's a $build" / "executor_runner", "stand_in_runner.py"))


@pytest.fixture
def make_pte(tmp_path):
    def make_pte(**behaviour):
        path = tmp_path / "my model; v2.pte"
        path.write_text(json.dumps({**behaviour, "pid_file": str(tmp_path / "pid")}))
        return path

    return make_pte


@pytest.fixture
def phone(tmp_path, monkeypatch):
    folder = tmp_path / "phone"
    (folder / "tmp").mkdir(parents=True)
    (folder / "devices").write_text("PHONE1\tdevice\n")
    (folder / "logcat").write_text(f"{time.time() + 60} main E/Messages(    1): another app's line\n")
    install_stand_in(folder / "bin" / "logcat", "stand_in_logcat.py")
    listed = "\n".join(f"[{name}]: [{value}]" for name, value in PROPERTIES.items())
    tools = {
        "getprop": f"echo '{listed}'",
        "cmd": f"echo '{json.dumps(VKJSON)}'",
        "dumpsys": "echo 'GLES: ARM, Mali-G715, OpenGL ES 3.2 v1.r46p0'",
    }
    for name, text in tools.items():
        write_script(folder / "bin" / name, "/bin/sh", text)
    adb = install_stand_in(tmp_path / "platform-tools" / "adb", "stand_in_adb.py")
    monkeypatch.setenv("PATH", f"{adb.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PHONE", str(folder))
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    return folder


@pytest.fixture(scope="module")
def sshd(tmp_path_factory, eventually):
    """A real OpenSSH server on the loopback address, with keys of its own."""
    folder = tmp_path_factory.mktemp("sshd")
    for name in ("host", "user", "stranger"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"UserKnownHostsFile {folder}/known_hosts\nIdentitiesOnly yes\nKexAlgorithms curve25519-sha256\n"
    )
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"PidFile {folder}/pid\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"SetEnv HOME={folder}\n"
    )
    (folder / ".bashrc").write_text("echo Welcome\n")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # the service makes this, and a container never starts the service
    command = [shutil.which("sshd") or "/usr/sbin/sshd", "-D", "-E", folder / "log", "-f", folder / "sshd_config"]
    with subprocess.Popen(command) as server:
        try:
            eventually((folder / "pid").exists)
            options = {"host": "127.0.0.1", "port": port, "identity": folder / "user", "config": folder / "config"}
            yield SimpleNamespace(options=options, folder=folder, pid=server.pid)
        finally:
            server.terminate()


@pytest.fixture(params=["local", "ssh", "adb"])
def route(request, tmp_path):
    """A Runner's options for one transport, and the folder that must be empty once it has finished."""
    if request.param == "adb":
        return SimpleNamespace(options={"via": "adb"}, scratch=request.getfixturevalue("phone") / "tmp")
    scratch = tmp_path / "scratch, 'quoted' $(exit)"
    scratch.mkdir()
    options = {"via": "ssh", **request.getfixturevalue("sshd").options} if request.param == "ssh" else {}
    return SimpleNamespace(options={**options, "folder": str(scratch)}, scratch=scratch)
