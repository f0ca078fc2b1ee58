"""The source by which a reproducer runs a .pte through the same runner and transport, without the workbench."""

from __future__ import annotations

from collections.abc import Mapping

from workbench.backends.remote.shell import quote_path
from workbench.backends.remote.transports import Adb, Ssh, Transport

_LOAD = '''

def shell(script, data=b""):
    command = [*SHELL, "sh -c " + shlex.quote("printf BEGIN:; " + script)]  # login scripts may print first
    return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout.partition(b"BEGIN:")[2]

{files}

def load_pte(buffer, inputs, outputs):
    """`inputs` and `outputs` are examples with the exported shapes, dtypes and dim orders."""
    # This shell removes the scratch folder once this process has gone, however it goes.
    script = {keeper!r}
    command = [*SHELL, "sh -c " + shlex.quote(script)]
    keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    folder = next(line[7:].strip().decode() for line in keeper.stdout if line.startswith(b"folder="))
    put(bytes(buffer), folder + "/model.pte")
{runner}
    def execute(*flags):
        words = ["env", *(name + "=" + value for name, value in RUNNER_ENV.items()), runner, "--model_path=model.pte"]
        start = shlex.join(["sh", "-c", 'echo $$ >pid; exec "$@"', "sh", *words, *flags])
        script = "cd " + shlex.quote(folder) + " && rm -f out-*.bin && " + start + " >/dev/null 2>log; s=$?"
        *log, status = shell(script + "; rm -f pid; tail -n 5 log; echo; echo $s").decode(errors="replace").splitlines()
        return int(status), "executor_runner ended with status " + status + "\\n" + "\\n".join(log)

    status, report = execute("--num_executions=0")
    if status:
        raise RuntimeError("The model does not load: " + report)
    calls = 0

    def run(*tensors):
        nonlocal calls
        calls += 1  # the runner keeps only its last outputs, so call k is a process that executes k times
        names = ["in-" + str(index) for index in range(len(tensors))]
        for name, tensor, like in zip(names, tensors, inputs):
            flat = tensor.detach().permute(like.dim_order()).contiguous()
            put(ctypes.string_at(flat.data_ptr(), flat.nbytes), folder + "/" + name)
        status, report = execute("--inputs=" + ",".join(names), "--output_file=out", "--num_executions=" + str(calls))
        if 128 < status <= 192:  # the runner was killed by a signal: die as an engine in this process would
            print(report, file=sys.stderr, flush=True)
            os.kill(os.getpid(), status - 128)
        if status:
            raise RuntimeError(report)
        results = []
        for index, like in enumerate(outputs):
            content, order = get(folder + "/out-" + str(index) + ".bin"), like.dim_order()
            flat = torch.frombuffer(bytearray(content), dtype=like.dtype) if content else torch.empty(0).to(like.dtype)
            stored = flat.reshape([like.shape[dim] for dim in order])
            results.append(stored.permute([order.index(dim) for dim in range(like.dim())]))
        return results

    run.keeper = keeper
    return run
'''
_STREAMED = """
def put(data, path):
    shell("cat >" + shlex.quote(path), data)


def get(path):
    return shell("cat " + shlex.quote(path))
"""
_PUSHED = """
def put(data, path):
    with tempfile.TemporaryDirectory() as here:
        pathlib.Path(here, "file").write_bytes(data)
        subprocess.run(["adb", "push", os.path.join(here, "file"), path], stdout=subprocess.DEVNULL, check=True)


def get(path):
    with tempfile.TemporaryDirectory() as here:
        subprocess.run(["adb", "pull", path, os.path.join(here, "file")], stdout=subprocess.DEVNULL, check=True)
        return pathlib.Path(here, "file").read_bytes()
"""
_COPY_RUNNER = """\
    runner = folder + "/runner"
    put(pathlib.Path(RUNNER).expanduser().read_bytes(), runner)
    shell("chmod 700 " + shlex.quote(runner))
"""
_LOCAL_RUNNER = "    runner = os.path.expanduser(RUNNER)\n"
_REMOTE_RUNNER = """\
    path = '"$HOME"/' + shlex.quote(RUNNER[2:]) if RUNNER.startswith("~/") else shlex.quote(RUNNER)
    find = "if [ -f {0} ]; then realpath {0}; else command -v {0}; fi".format(path)
    runner = shell(find).decode().strip()
"""


def lines(transport: Transport, runner: str, copied: bool, env: Mapping[str, str]) -> list[str]:
    parent = quote_path(transport.folder) if transport.folder else '"${TMPDIR:-/tmp}"'
    keeper = (
        f'd=$(mktemp -d {parent}/repro.XXXXXXXX) || exit; trap "" HUP; echo "folder=$d"; read -r _; '
        '{ kill -9 $(cat "$d/pid"); } 2>/dev/null; rm -rf "$d"'
    )
    is_adb = isinstance(transport, Adb)
    is_local = not isinstance(transport, Adb | Ssh)
    modules = ["ctypes", "os", *["pathlib"] * (copied or is_adb), "shlex", "subprocess", "sys", *["tempfile"] * is_adb]
    header = [
        *(f"import {module}" for module in modules),
        "",
        "import torch",
        "",
        f'RUNNER = os.environ.get("EXECUTOR_RUNNER", {runner!r})',
        # Published paths begin with ~, which no driver expands.
        f"RUNNER_ENV = {{name: os.path.expanduser(value) for name, value in {dict(env)!r}.items()}}"
        if env and is_local
        else f"RUNNER_ENV = {dict(env)!r}",
        *_shell_lines(transport),
    ]
    body = _LOAD.format(
        files=_PUSHED if is_adb else _STREAMED,
        keeper=keeper,
        runner=_COPY_RUNNER if copied else _LOCAL_RUNNER if is_local else _REMOTE_RUNNER,
    )
    return [*header, *body.splitlines()]


def _shell_lines(transport: Transport) -> list[str]:
    if isinstance(transport, Adb):
        chosen = [f'os.environ.setdefault("ANDROID_SERIAL", {transport.serial!r})'] if transport.serial else []
        return [*chosen, 'SHELL = ["adb", "shell", "-T"]']
    if isinstance(transport, Ssh):
        *options, host = transport.prefix()
        return [f'SHELL = [*{options!r}, os.environ.get("RUNNER_HOST", {host!r})]']
    return [f"SHELL = {transport.prefix()!r}"]
