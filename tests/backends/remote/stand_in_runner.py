"""A stand-in for ExecuTorch's executor_runner, which no wheel ships: the flags, files, log lines and aborts of 1.4.1.

Its "model" is JSON. Outputs are a copy of each input, then int64 [process id, call, $STAND_IN_NUMBER].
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
known = ["inputs", "model_path", "num_executions", "output_file"]
known += [] if build == "old" else ["method_name", "print_output", "server_mode"]
flags = dict(word[2:].partition("=")[::2] for word in sys.argv[1:])


def log(level, text):
    if build == "android":
        with open(Path(os.environ["PHONE"], "logcat"), "a") as logcat:
            print(f"{level}/ExecuTorch({os.getpid():5}): {text}", file=logcat)
    elif build != "silent":
        print(f"{level} 00:00:00.001 executorch:executor_runner.cpp:1] {text}", file=sys.stderr, flush=True)


def execute(call):
    if call == model.get("at"):
        if model["do"] == "crash":
            log("E", "vkQueueSubmit returned -4")
            os.kill(os.getpid(), signal.SIGSEGV)
        if model["do"] == "refuse":
            log("E", "KernelCall failed at instruction 0:2 in operator aten::cat.out: 0x12")
            log("F", "Execution of method forward failed with status 0x12")
            os.abort()
        if model["do"] == "lack a feature":
            print("  what():  Shader add_half not compatible with device.", file=sys.stderr, flush=True)
            os.abort()
        if model["do"] == "run out of memory":
            os.kill(os.getpid(), signal.SIGKILL)
        if model["do"] == "hang":
            Path(model["pid_file"]).write_text(str(os.getpid()))
            time.sleep(60)
        if model["do"] == "write nothing":
            return []
    copies = [Path(name).read_bytes() for name in flags.get("inputs", "").split(",") if name]
    return [*copies, struct.pack("3q", os.getpid(), call, int(os.environ.get("STAND_IN_NUMBER", 0)))]


def write(outputs):
    for index, content in enumerate(outputs if "output_file" in flags else []):
        Path(f"{flags['output_file']}-{index}.bin").write_bytes(content)


if "help" in flags:
    print("\n".join(f"    -{name} (Help.) type: string" for name in known))
    sys.exit(1)
if unknown := flags.keys() - set(known):
    sys.exit(f"ERROR: unknown command line flag '{unknown.pop()}'")
model = json.loads(Path(flags["model_path"]).read_text())
log("I", "Using method forward")
if model.get("backend"):
    log("E", f"Backend {model['backend']} is not registered.")
    log("F", "Loading of method forward failed with status 0x20")
    os.abort()
log("I", "Model loaded in 1.0 ms.")
if "server_mode" in flags:
    for call, _ in enumerate(sys.stdin, 1):
        write(execute(call))
        log("I", "SERVER MODE DONE")
else:
    write([[], *(execute(call + 1) for call in range(int(flags.get("num_executions", 1))))][-1])
