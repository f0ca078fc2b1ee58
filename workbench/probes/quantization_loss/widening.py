"""A quantized stage beside its float model, and ways to run it on the engine with some layers kept wider."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

import torch

from workbench.backends.protocol import Compiler, Quantizer
from workbench.execution.plan.run_plan import RunPlan
from workbench.execution.planning.quantizing import by_lines, lines_of
from workbench.execution.reference.measured import ideal_outputs
from workbench.execution.sessions.job import Job
from workbench.graph import cut
from workbench.graph.ir import Graph, Node, Ref, Site, Tensors
from workbench.graph.quantized import qdq
from workbench.graph.quantized.partly_rounded import PartlyRounded
from workbench.graph.quantized.roundings import float_weight, roundings_of
from workbench.judging.quantization_loss import relative_error
from workbench.numerics.layout import Layout
from workbench.results.errors import UnavailableError
from workbench.worker.protocol.forms import GraphForm, Pickled, StageForm
from workbench.worker.protocol.messages import command
from workbench.worker.reference import ReferenceCommands


class QuantizedStage:
    def __init__(self, plan: RunPlan, stage: str) -> None:
        self.plan, self.stage = plan, stage
        self.calls = plan.quantized[stage].calls
        self.plain = plan.quantized[stage].plain
        self._sources: dict[Site, torch.Tensor | None] = {}  # of the stored weights, which all the calls share

    def worst_samples(self, most: int) -> list[int]:
        """The positions of the calls that lose most."""
        positions = list(range(len(self.calls)))
        if (plain := self.plain) and len(positions) > most:
            positions.sort(key=lambda at: -relative_error([ideal_outputs(self.calls[at])], [plain.outputs[at]]))
        return positions[:most]

    def partly_rounded(self, position: int) -> PartlyRounded:
        call = self.calls[position]
        graph = dataclasses.replace(call.graph, outputs=call.graph.outputs[: call.returned])
        if self.plain:
            unquantized = self.plain.graphs[position]
            if not any(map(qdq.dequantizes, graph.nodes)):
                graph = self._with_integer_weights(unquantized)
            for each in roundings_of(graph):
                if not each.quantize and each.site not in self._sources:
                    self._sources[each.site] = float_weight(each, graph, unquantized)
        sources = {site: weight for site, weight in self._sources.items() if weight is not None}
        return PartlyRounded(graph, call.job.inputs, sources)

    def by_quantizer(self, quantizer: Quantizer) -> tuple[str, list[Job]]:
        """Its lines, and a job for each call of the model that those very lines give."""
        packed = self.plan.model
        lines = lines_of(quantizer)
        case = packed.float_case()
        again = packed.with_case(dataclasses.replace(case, model=by_lines(case, lines, self.plan.target)))
        jobs = [call.job for call in self.calls]
        forms = [job.model for job in jobs if isinstance(job.model, StageForm) and isinstance(job.model.case, Pickled)]
        if len(forms) == len(jobs):
            return lines, [
                dataclasses.replace(
                    job,
                    key=job.key + again.pickled.name,
                    model=dataclasses.replace(form, case=again.pickled),
                    lasting=False,
                )
                for job, form in zip(jobs, forms, strict=True)
            ]
        with again.on_cpu() as worker:
            graphs = [again.returning_graph(worker, self.stage, call.sample, call.job.inputs) for call in self.calls]
        return lines, self._jobs(graphs)

    def without(self, roundings: Collection[Site]) -> list[Job]:
        """For a model that was quantized elsewhere: a job for each call of its graph, less these roundings."""
        return self._jobs([self.partly_rounded(at).without(roundings) for at in range(len(self.calls))])

    def run(self, jobs: Sequence[Job]) -> list[Tensors]:
        outputs = []
        with self.plan.target.session() as session:
            for job, call in zip(jobs, self.calls, strict=True):
                if (result := session.run(job)).failure:
                    raise UnavailableError(f"a {result.failure}: {result.detail}")
                outputs.append(result.outputs[: call.returned])
        return outputs

    def _jobs(self, graphs: Sequence[Graph]) -> list[Job]:
        pairs = zip(graphs, self.calls, strict=True)
        return [self.plan.target.graph_job(graph, call.job.inputs, call.job.cpu_seconds) for graph, call in pairs]

    def _with_integer_weights(self, graph: Graph) -> Graph:
        """The float graph, with torchao's int8 weights dequantized in place of its own.

        Those weights multiply as integers and scale the result, so their own graph has no call that dequantizes.
        """
        weights = dict(self.plan.model.stages[self.stage].named_parameters(remove_duplicate=False))
        constants = dict(graph.constants)
        nodes: list[Node] = []
        layouts = dict(graph.layouts)
        for node in graph.nodes:
            held = vars(weights.get(f"{node.site.module}.weight".lstrip("."), torch.empty(0)))
            if node.site.short_op == "linear" and "block_size" in held and held["qdata"].dtype == torch.int8:
                codes, scale, weight = (f"{node.outputs[0]}_{part}" for part in ("codes", "scale", "weight"))
                constants |= {codes: held["qdata"], scale: held["scale"]}
                layouts |= {name: Layout.of(constants[name]) for name in (codes, scale)}
                layouts[weight] = layouts[node.inputs[1]]
                site = dataclasses.replace(node.site, op="torchao.dequantize_affine.default")
                arguments = (Ref(codes), list(held["block_size"]), Ref(scale), None, torch.int8)
                nodes.append(Node(site, arguments, {"output_dtype": layouts[weight].dtype}, (weight,)))
                node = dataclasses.replace(node, args=(node.args[0], Ref(weight), *node.args[2:]))
            nodes.append(node)
        changed = dataclasses.replace(graph, nodes=tuple(nodes), constants=constants, layouts=layouts)
        return cut.up_to(changed, graph.outputs)


def built_size(plan: RunPlan, job: Job) -> int:
    """The bytes of the engine's files. For an engine that builds none, those of the weights."""
    target = plan.target
    if target.can(Compiler):
        return sum(file.stat().st_size for file in target.built(job).rglob("*") if file.is_file())
    if isinstance(job.model, GraphForm):
        layouts = [blob.layout for blob in job.model.graph["constants"].values()]
        return sum(layout.numel * layout.dtype.itemsize for layout in layouts)
    assert isinstance(job.model, StageForm)
    with plan.model.on_cpu() as worker:
        traced = worker.ask(command(ReferenceCommands.trace, job.model, job.inputs))
    return built_size(plan, dataclasses.replace(job, model=GraphForm(traced.graph)))
