"""ONNX's own node tests, run on ONNX Runtime's CPU and judged node by node, as a file with no model is.

The judge never sees a test's expected outputs. They only tell afterwards whether an alarm was right. Each test is then
judged again with a planted fault: if it is one node, its largest result is off by 1%, or by 10% in half precision.

    python benchmarks/onnx_nodes.py [PART_OF_A_NAME ...]
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from workbench.backends.spec import parse_spec
from workbench.execution.clock import Clock
from workbench.execution.reference.nodes import NodeReferences, PlainNodes
from workbench.execution.reference.plain_paths import PlainRunner, plain_runners
from workbench.execution.sessions.target import Target
from workbench.formats.arrays import is_float, to_array, to_tensor
from workbench.formats.graph import Value, Values
from workbench.formats.protocol import ModelFile, PlainPath
from workbench.formats.registry import read_file
from workbench.judging.taps.node_judge import NodeJudge
from workbench.results.control import Control
from workbench.results.errors import WorkbenchError
from workbench.worker.protocol.blobs import Blobs

NOT_RUN = "not run: strings, sequences or unusual types, or ONNX Runtime refuses it"


class Bench:
    """One engine process and one plain path serve all the tests."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.engine = PlainRunner(PlainPath("onnxruntime", "ONNX Runtime"), target)
        self.plain: list[PlainRunner] = []

    def outcomes(self, test: Any, path: Path) -> list[str]:
        given, expected = ([_as_array(value) for value in values] for values in test.data_sets[0])
        onnx.save(test.model, path)
        try:
            file = read_file(path)
            if file.random_operator:
                return ["not judged here: it draws random numbers"]
            seen = self._run(file, given)
        except (WorkbenchError, TypeError, AttributeError):
            return [NOT_RUN]
        assert file.graph
        outputs = [seen.get(name) for name in file.graph.outputs]
        if not all(isinstance(value, np.ndarray) for value in (*outputs, *expected)):
            return [NOT_RUN]
        is_expected = all(map(_is_as_expected, outputs, expected))
        found, nodes = self._judge(file, given, seen)
        outcome = f"{found}, and its outputs are {'' if is_expected else 'not '}the test's"
        if found != "right" or not is_expected:
            print(f"{test.name}: {outcome} {nodes}", flush=True)
        spoiled = _spoiled(seen, file.graph.outputs) if found == "right" and len(file.graph.nodes) == 1 else None
        if spoiled is None:
            return [outcome]
        planted, _ = self._judge(file, given, spoiled)
        if planted != "condemned":
            print(f"{test.name}: with a planted fault, {planted}", flush=True)
        return [outcome, f"with a planted fault: {planted}"]

    def _run(self, file: ModelFile, given: Sequence[Value]) -> dict[str, Value]:
        graph = file.graph
        assert graph
        names = [name for node in graph.nodes if node.can_be_tapped for name in node.outputs]
        inputs = tuple(map(to_tensor, given))
        tapped = graph.write(graph.nodes, dict(zip(graph.inputs, given, strict=True)), names)
        return dict(zip(names, map(to_array, self.engine.run(tapped, inputs)), strict=True))

    def _judge(self, file: ModelFile, given: Sequence[Value], seen: Mapping[str, Value]) -> tuple[str, list[str]]:
        references = NodeReferences(file, self.target, None, patient=False)
        self.plain = self.plain or plain_runners(file, self.target)
        references.paths = [PlainNodes(runner, references) for runner in self.plain]
        judge, values = NodeJudge(references), Values(references.graph, given)
        found: dict[str, list[str]] = {"condemned": [], "suspected": [], "no reference": []}
        for node in references.graph.nodes:
            operands = values.inputs_of(node)
            try:
                if not node.can_be_tapped:
                    values.advance(node, references.compute(node, operands, wide=False))
                    continue
                results = [seen[name] for name in node.outputs]
                values.advance(node, results)
                judgement = judge(node, operands, tuple(map(to_tensor, results)))
            except WorkbenchError:
                found["no reference"].append(node.op)
                break
            if judgement.status not in ("ok", "inherited"):
                kind = "suspected" if node.site in judge.unconfirmed else "condemned"
                found[kind].append(f"{node.op} off by {judgement.error:.2g}")
        return next(((kind, ops) for kind, ops in found.items() if ops), ("right", []))


def _as_array(value: Any) -> Value:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _is_as_expected(output: Value, expected: Value) -> bool:
    share = 1e-2 if output.itemsize == 2 and is_float(output) else 1e-3
    if output.shape != expected.shape:
        return False
    output, expected = output.astype("float64"), expected.astype("float64")
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.allclose(output, expected, share, largest * share / 100, equal_nan=True)


def _spoiled(seen: Mapping[str, Value], outputs: Sequence[str]) -> dict[str, Value] | None:
    output = seen[outputs[0]].copy()
    if not is_float(output) or not output.size or not np.isfinite(output).all() or not output.any():
        return None
    output.flat[np.abs(output).argmax()] *= 0.9 if output.itemsize == 2 else 0.99
    return {**seen, outputs[0]: output}


def main() -> None:
    with warnings.catch_warnings(), contextlib.redirect_stdout(None):
        warnings.simplefilter("ignore")
        tests = [test for test in collect_testcases() if any(part in test.name for part in sys.argv[1:] or [""])]
    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        spec = dataclasses.replace(parse_spec("onnxruntime"), exports=False)
        with (target := Target(spec, Blobs(Path(folder)), Clock(Control()))):
            bench = Bench(target)
            for number, test in enumerate(tests):
                counts.update(bench.outcomes(test, Path(folder) / f"test{number}.onnx"))
    print(f"\n{len(tests):,} tests of onnx {onnx.__version__}")
    for outcome, number in sorted(counts.items()):
        print(f"{number:6,} {outcome}")


if __name__ == "__main__":
    main()
