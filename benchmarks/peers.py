"""What the tools that people use now make of a case: checks that raise an alarm, and tools that name an operator."""

import copy
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from architectures import LIBRARIES
from torch._dynamo.utils import same

from workbench.cases.case import samples_of, stages_of
from workbench.graph.flat import Flat, cast, named_tensors
from workbench.results.investigation import select
from workbench.results.records import DIED, Expected

CHECKS = ("assert_close", "cosine", "dynamo_same")


def alarms(case, found, dtype):
    """Each check sees all of our runs of the first sample, against eager torch on the CPU in the same dtype."""
    model, (inputs, *_) = _flat(case, dtype)
    with torch.no_grad():
        want = model(*inputs)[0]
    expected = select(found, Expected)[0]
    runs = found.runs.query("sample == 0 and output == @expected.output")
    if runs.status.isin(DIED).any():
        return dict.fromkeys(CHECKS, True)
    raised = dict.fromkeys(CHECKS, False)
    for got in map(found.tensor, runs.hash.unique()):
        try:
            torch.testing.assert_close(got, want)
        except AssertionError:
            raised["assert_close"] = True
        raised["cosine"] |= not torch.cosine_similarity(got.double().flatten(), want.double().flatten(), 0) >= 0.99
        raised["dynamo_same"] |= not same(want, got, found.tensor(expected.tensor).double(), log_error=lambda *_: None)
    return raised


def debug_mode(model, samples, spec):
    """As documented: hashes of each operator's output, compared between runs. It names kernels, such as addmm."""
    from torch.utils._debug_mode import DebugMode

    class OnTheSimulatedDevice(DebugMode):
        """It passes over tensor subclasses, and the simulated device's tensors are one."""

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return super().__torch_dispatch__(func, (), args, kwargs)

    runpy.run_path(spec.partition("plugin=")[2])
    device = spec.partition(",")[0]
    model, inputs = model.to(device), [tensor.to(device) for tensor in samples[0]]
    first = None
    for _ in range(12):
        with OnTheSimulatedDevice() as mode, DebugMode.log_tensor_hashes():
            model(*inputs)
        first = first or mode.logs
        for mismatch in DebugMode.check_hash_mismatches(first, mode.logs):
            if mismatch["hash1"] == mismatch["hash1"] or mismatch["hash2"] == mismatch["hash2"]:  # not NaN twice
                return [mismatch["call"]]
    return []


def tap_compare(model, samples, spec):
    """Each operator's output against eager torch's. It gives a table and no verdict."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.devtools import intermediate_output_tap as taps

    partitioners = [XnnpackPartitioner()] if "xnnpack" in spec else []
    rules = taps.select_all_call_function(), taps.FULL_TENSOR
    table, _ = taps.tap_compare(model, samples[0], partitioners, rules=rules)
    return _by_eye(zip(table.op_target, table.sqnr_db, strict=True))


def _by_eye(rows):
    """Stands in for a reader of operators and their SQNRs: under 80 dB, and 20 dB under all before it."""
    blamed, limit = [], 80
    for op, decibels in rows:
        if decibels < limit:
            blamed.append(op)
        limit = min(limit, decibels - 20)
    return blamed


def inspector(model, samples, spec):
    """ExecuTorch's numeric gap, from an ETRecord and an ETDump. All that a delegate took is one row."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.devtools import Inspector
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    partitioners = [XnnpackPartitioner()] if "xnnpack" in spec else []
    inputs = samples[0]
    exported = torch.export.export(model, inputs)
    lowered = to_edge_transform_and_lower(exported, partitioner=partitioners, generate_etrecord=True).to_executorch()
    record = lowered.get_etrecord()
    record.update_representative_inputs(inputs)
    record.save("etrecord.bin")
    program = Runtime.get().load_program(lowered.buffer, enable_etdump=True, debug_buffer_size=1 << 26)
    program.load_method("forward").execute(inputs)
    program.write_etdump_result_to_file("etdump.etdp", "outputs.bin")
    found = Inspector(etdump_path="etdump.etdp", etrecord="etrecord.bin", debug_buffer_path="outputs.bin")
    gaps = found.calculate_numeric_gap("SNR")
    rows = _by_eye((row.aot_ops, min(row.gap)) for row in gaps.itertuples())
    return [op for ops in rows for op in ops]


def polygraphy(model, samples, spec):
    """Every output at its default tolerance, against ONNX's reference evaluator, since it cannot run torch."""
    from onnx.reference import ReferenceEvaluator
    from polygraphy import constants
    from polygraphy.backend.onnx import modify_outputs
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator, IterationResult

    inputs = samples[0]
    proto = torch.onnx.export(torch.export.export(model, inputs), verbose=False).model_proto
    makers = {name: node for node in proto.graph.node for name in node.output}
    feed = {value.name: tensor.numpy() for value, tensor in zip(proto.graph.input, inputs, strict=True)}
    tapped = modify_outputs(copy.deepcopy(proto), outputs=constants.MARK_ALL)
    results = Comparator.run([OnnxrtRunner(SessionFromOnnx(tapped.SerializeToString()))], data_loader=[feed])
    values = ReferenceEvaluator(proto).run(None, feed, intermediate=True)
    results.append(("reference", [IterationResult({name: values[name] for name in makers if name in values})]))
    ((matches,),) = Comparator.compare_accuracy(results)[0].values()
    failed = [makers[name] for name in makers if name in matches and not matches[name]]
    return re.findall(r"target=torch\.ops\.([\w.]+)", str(failed[0].metadata_props))[:1] if failed else []


def compiler_bisector(model, samples, spec):
    """With assert_close as its test."""
    from torch._inductor.compiler_bisector import CompilerBisector

    def passes():
        torch._dynamo.reset()
        compiled = torch.compile(model)
        try:
            for inputs in samples:
                torch.testing.assert_close(compiled(*inputs), model(*inputs))
        except AssertionError:
            return False
        return True

    result = CompilerBisector.do_bisect(passes)
    return [str(result.debug_info)] if result else []


def minifier(model, samples, spec):
    """Inductor's accuracy minifier. It blames the operators that are left in its last script."""
    torch._dynamo.config.repro_after, torch._dynamo.config.repro_level = "aot", 4
    torch._dynamo.config.debug_dir_root = os.getcwd()
    compiled = torch.compile(model)
    try:
        for inputs in samples:
            compiled(*inputs)
    except Exception:
        if not (scripts := list(Path().rglob("minifier_launcher.py"))):
            raise
        subprocess.run([sys.executable, scripts[0].absolute()], cwd=scripts[0].parent, timeout=_SECONDS - 60)
        last = max([*scripts, *Path().rglob("repro.py")], key=lambda path: path.stat().st_mtime)
        return re.findall(r"= torch\.ops\.(\w+\.\w+)", last.read_text())
    return []


_SECONDS = 480
_LOCATORS = {
    "planted": {"DebugMode": debug_mode},
    "executorch": {"tap_compare": tap_compare, "Inspector": inspector},
    "onnxruntime": {"Polygraphy": polygraphy},
    "inductor": {"CompilerBisector": compiler_bisector, "minifier": minifier},
}
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["peers", "executorch.exir", "onnxscript.optimizer", *LIBRARIES])


def blames(load, spec, dtype, *, hangs=False):
    """For each tool that works on this backend: the operators that it names, or None if it gave no answer."""
    answers = {}
    for name, tool in _LOCATORS.get(re.match(r"\w+", spec)[0], {}).items():
        ours, theirs = _processes.Pipe()
        with tempfile.TemporaryDirectory() as folder:
            child = _processes.Process(target=_answer, args=(tool, load, spec, dtype, folder, theirs))
            child.start()
            child.join(20 if hangs else _SECONDS)
            child.kill()
        answers[name] = ours.recv() if ours.poll() else {"named": None, "error": "it died or did not finish"}
    return answers


def _answer(tool, load, spec, dtype, folder, pipe):
    model, samples = _flat(load(), dtype)
    os.chdir(folder)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder  # the minifier never sees a graph that comes from the cache
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        with torch.no_grad():
            pipe.send({"named": tool(model, samples, spec)})
    except Exception as error:
        pipe.send({"named": None, "error": repr(error)[:300]})


def _flat(case, dtype):
    """The model as one that takes a tuple of tensors, and that tuple for each sample."""
    (model,), samples = stages_of(case.model).values(), samples_of(case.inputs)
    calls = [tuple(tensor for _, tensor in named_tensors(sample)) for sample in samples]
    if dtype:
        model = cast(copy.deepcopy(model), getattr(torch, dtype))
        calls = [tuple(x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in call) for call in calls]
    return Flat(model, samples[0]), calls
