"""A stand-in for ExecuTorch's executor_runner, which no wheel ships: the flags, files, log lines and aborts of 1.4.1.

Its "model" is JSON. Outputs are a copy of each input, then int64 [process id, call, $STAND_IN_NUMBER or else
--cpu_threads]. As in the real one, an input that is None needs a file, and an output that is None gets none.
STAND_IN_BUILD is "silent" for a build without logging, "old" for one without --server_mode, "android" for logcat.
"""

import json
import os
import signal
import struct
import sys
import time
from pathlib import Path

build = os.environ.get("STAND_IN_BUILD", "")
known = ["cpu_threads", "inputs", "model_path", "num_executions", "output_file"]
known += [] if build == "old" else ["method_name", "print_output", "server_mode"]
if build == "qualcomm":
    known = ["input_list_path", "iteration", "model_path", "output_folder_path"]
if build == "unlinked":
    sys.exit('CANNOT LINK EXECUTABLE "./runner": library "libc++_shared.so" not found: needed by main executable')
flags = dict(word[2:].partition("=")[::2] for word in sys.argv[1:])


def to_logcat(buffer, tag, pid, *lines, age=0):
    with open(Path(os.environ["PHONE"], "logcat"), "a") as logcat:
        logcat.writelines(f"{time.time() - age} {buffer} {tag}({pid:5}): {line}\n" for line in lines)


def die(number, abort_message=None):
    """On Android another process writes a crash dump, whose last lines are the outermost frames."""
    if build == "android":
        pid, what = os.getpid(), f"signal {number} ({signal.Signals(number).name}), code -1 (SI_QUEUE)"
        to_logcat("crash", "F/libc    ", pid, f"Fatal {what} in tid {pid} (runner), pid {pid} (runner)")
        dump = ["*** *** *** *** *** ***", "ABI: 'arm64'", f"pid: {pid}, tid: {pid}, name: runner  >>> runner <<<"]
        dump += [
            "uid: 2000",
            f"{what}, fault addr --------",
            *[f"Abort message: '{abort_message}'"] * bool(abort_message),
        ]
        dump += [f"    x{row}  0000000000000000  x{row + 1}  0000000000002f1c" for row in range(0, 30, 2)]
        dump += ["backtrace:", *(f"      #{n:02} pc 00000000000{n:02}d10  /runner (frame_{n}+164)" for n in range(40))]
        to_logcat("crash", "F/DEBUG   ", pid + 1, *dump)
    os.kill(os.getpid(), number)


def throw(what):
    """Nothing in the runner catches an exception."""
    message = f"terminating due to uncaught exception of type {what}"
    print(f"libc++abi: {message}", file=sys.stderr, flush=True)
    die(signal.SIGABRT, message)


def log(level, text):
    if build == "android":
        to_logcat("main", f"{level}/ExecuTorch", os.getpid(), text)
    elif build != "silent":
        print(f"{level} 00:00:00.001 executorch:executor_runner.cpp:1] {text}", file=sys.stderr, flush=True)


def execute(call):
    if call == model.get("at"):
        if model["do"] == "crash":
            log("E", "vkQueueSubmit returned -4")
            die(signal.SIGSEGV)
        if model["do"] == "refuse":
            log("E", "KernelCall failed at instruction 0:2 in operator aten::cat.out: 0x12")
            log("F", "Execution of method forward failed with status 0x12")
            die(signal.SIGABRT)
        if model["do"] == "lack a feature":
            throw(
                "vkcompute::vkapi::ShaderNotSupportedError: Shader where_bool not compatible with device. "
                "Missing support for extension or physical device feature: VK_KHR_8bit_storage"
            )
        if model["do"] == "throw":
            throw(model["what"])
        if model["do"] == "run out of memory":
            os.kill(os.getpid(), signal.SIGKILL)
        if model["do"] == "hang":
            Path(model["pid_file"]).write_text(str(os.getpid()))
            time.sleep(60)
        if model["do"] == "write nothing":
            return []
    copies = [Path(name).read_bytes() for name in flags.get("inputs", "").split(",") if name]
    copies = [None if index in model.get("nones", ()) else content for index, content in enumerate(copies)]
    number = int(os.environ.get("STAND_IN_NUMBER", flags.get("cpu_threads", 0)))
    return [*copies, struct.pack("3q", os.getpid(), call, number)]


def write(outputs):
    for index, content in enumerate(outputs if "output_file" in flags else []):
        if content is not None:
            Path(f"{flags['output_file']}-{index}.bin").write_bytes(content)


if "help" in flags:
    print("\n".join(f"    -{name} (Help.) type: string" for name in known))
    sys.exit(1)
if unknown := flags.keys() - set(known):
    sys.exit(f"ERROR: unknown command line flag '{unknown.pop()}'")
model = json.loads(Path(flags["model_path"]).read_text())
if build == "android":
    to_logcat("main", "E/Bank", os.getpid(), "a line of an earlier process with the same id", age=60)
log("I", "Using method forward")
if model.get("backend") or (model.get("operator") and ("inputs" in flags or not model.get("only_later"))):
    log(
        "E",
        f"Backend {model['backend']} is not registered."
        if "backend" in model
        else f"Missing operator: [0] {model['operator']}",
    )
    log("F", "Loading of method forward failed with status 0x20")
    die(signal.SIGABRT)
log("I", "Model loaded in 1.0 ms.")
if "server_mode" in flags:
    for call, _ in enumerate(sys.stdin, 1):
        write(execute(call))
        log("I", "SERVER MODE DONE")
else:
    write([[], *(execute(call + 1) for call in range(int(flags.get("num_executions", 1))))][-1])
