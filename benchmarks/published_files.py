"""Published ONNX files, each alone on `onnxruntime`: the verdict, and its time beside that of a plain script.

The plain script runs the file on the same samples as often, and once more with no optimizations. With `--plant`, a
plugin makes one product in the middle of the file 5% too large, and that node should be the culprit.

    python benchmarks/published_files.py [--plant] [NAME ...]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import workbench as wb
from workbench.cases.load import load_case
from workbench.cases.made_inputs import first_sizes, made_sample
from workbench.results.investigation import select
from workbench.results.records import Engine

PLAIN = """
import sys, numpy, onnxruntime
path, runs, *files = sys.argv[1:]
samples = [dict(numpy.load(file)) for file in files]
session = onnxruntime.InferenceSession(path)
for sample in samples * int(runs):
    session.run(None, sample)
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession(path, options)
for sample in samples:
    session.run(None, sample)
"""
# It knows the node by its name, which a reproducer does not keep.
PLUGIN = """
import numpy, onnx, onnxruntime
from onnx import helper, numpy_helper

class Session(onnxruntime.InferenceSession):
    def __init__(self, model, *args, **kwargs):
        model = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
        for index, node in enumerate(model.graph.node):
            if node.name == {name!r}:
                result, node.output[0] = node.output[0], "planted"
                model.graph.initializer.append(numpy_helper.from_array(numpy.array(1.05, {dtype!r}), "factor"))
                model.graph.node.insert(index + 1, helper.make_node("Mul", ["planted", "factor"], [result]))
                break
        super().__init__(model.SerializeToString(), *args, **kwargs)

onnxruntime.InferenceSession = Session
"""


def minilm(name="model.onnx"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}")


def minilm_in_fp16(folder):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(minilm()), keep_io_types=True), folder / "fp16.onnx")
    return folder / "fp16.onnx"


def minilm_in_4_bits(folder):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, folder / "q4.onnx")
    return folder / "q4.onnx"


FILES = {
    "minilm": lambda _: minilm(),
    "minilm-int8": lambda _: minilm("model_quantized.onnx"),
    "minilm-fp16": minilm_in_fp16,
    "minilm-4bit": minilm_in_4_bits,
    "piper": lambda _: hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "kokoro": lambda _: hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


def timed(*command):
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=False, capture_output=True)
    return time.perf_counter() - began


def investigate(path, backend, folder, *options):
    """As a user's command, so that its imports and its report count."""
    seconds = timed("-m", "workbench", "investigate", path, "--backend", backend, "--out", folder / "out", *options)
    return wb.load(folder / "out"), seconds


def saved_samples(path, inv, folder):
    case = load_case(path)
    further = select(inv, Engine)[0].facts.get("further sizes", "").split(" at ")[1:]
    points = [{name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", each)} for each in further]
    for number, point in enumerate([first_sizes(case.file, case.made_with), *points]):
        pairs = zip(case.file.inputs, made_sample(case.file, point, case.made_with), strict=True)
        np.savez(folder / f"{number}.npz", **{port.name: tensor.numpy() for port, tensor in pairs})
        yield folder / f"{number}.npz"


def sound(path, folder):
    inv, ours = investigate(path, "onnxruntime", folder)
    runs = inv.runs["run"].nunique()
    plain = timed("-c", PLAIN, path, runs, *saved_samples(path, inv, folder))
    return f"{inv.verdict} | {runs} | {ours:.0f} | {plain:.1f} | {ours / (3 * plain + 15):.2f}"


def planted(path, folder):
    file = load_case(path).file
    nodes = [node for node in file.graph.nodes if node.op in ("MatMul", "MatMulNBits") and node.name]
    node = nodes[len(nodes) // 2]
    (folder / "planted.py").write_text(PLUGIN.format(name=node.name, dtype=file.computes_in or "float32"))
    inv, seconds = investigate(path, f"onnxruntime,plugin={folder}/planted.py", folder, "--probes", "locate")
    culprits = [(each.op, each.module, each.proven) for finding in inv.findings for each in finding.culprits]
    return f"{inv.verdict} | {node.name} | {culprits} | {seconds:.0f}"


if __name__ == "__main__":
    names = [name for name in sys.argv[1:] if name != "--plant"] or FILES
    measure = planted if "--plant" in sys.argv else sound
    if measure is sound:
        print("| File | Verdict | Runs | Seconds | The plain script's | Ours ÷ (3 times that + 15) |")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            print(f"| {name} | {measure(FILES[name](Path(folder)), Path(folder))} |", flush=True)
