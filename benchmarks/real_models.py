"""Real models with their real weights, at small sizes, on each vendor's engine. Prints the table of verdicts.

Results are added to --log as they come, and what that file holds already is not run again.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import workbench as wb
from workbench.results.investigation import select
from workbench.results.records import Engine, Opened

MODELS = {
    "sd-vae": {"size": 32},
    "smolvlm-vision": {"size": 64},
    "microsoft/resnet-50": {"size": 64},
}
ENGINES = (
    "vulkan",
    "openvino",
    "ncnn",
    "ncnn-vulkan",
    "litert",
    "executorch-openvino",
    "executorch-qnn",
    "onnxruntime,provider=QNN",
)


def measure(model, engine, runs):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        try:
            options = {"runs": runs, "probes": ["locate"], "out": Path(folder, "out")}
            inv = wb.investigate(model, backend=engine, settings=MODELS[model], **options)
        except wb.UnavailableError as error:
            row = {"verdict": "cannot run", "reason": str(error)}
        else:
            culprits = [culprit for finding in inv.findings for culprit in finding.culprits]
            row = {
                "verdict": inv.verdict,
                "reason": inv.reason,
                "error": inv.runs.error.max(),
                "culprits": sorted({f"{culprit.op}{'' if culprit.proven else ' (unproven)'}" for culprit in culprits}),
                "placement": select(inv, Engine)[0].placement,
                "random_weights": bool(select(inv, Opened)[0].random_weights),
            }
    return {"model": model, "engine": engine, "seconds": round(time.monotonic() - began), **row}


def cell(row):
    if row is None:
        return "not run"
    if row["verdict"] == "cannot run":
        return row["verdict"]
    notes = [f"{row['error']:.0e}", *row["culprits"], *["random weights"] * row["random_weights"]]
    return f"{row['verdict']} ({', '.join(notes)})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--models", nargs="*", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--engines", nargs="*", default=ENGINES, metavar="SPEC")
    parser.add_argument("--runs", type=int, default=1)
    args = parser.parse_args()

    args.log.touch()
    rows = {(row["engine"], row["model"]): row for row in map(json.loads, args.log.read_text().splitlines())}
    for engine in args.engines:
        for model in args.models:
            if (engine, model) not in rows:
                rows[engine, model] = measure(model, engine, args.runs)
                with args.log.open("a") as log:
                    print(json.dumps(rows[engine, model]), file=log)

    print(f"| Engine | {' | '.join(MODELS)} |\n|---|{'---|' * len(MODELS)}")
    for engine in dict.fromkeys([*ENGINES, *(engine for engine, _ in rows)]):
        print(f"| `{engine}` | {' | '.join(cell(rows.get((engine, model))) for model in MODELS)} |")
    for (engine, model), row in rows.items():
        if row["verdict"] != "healthy":
            print(f"- {model} on {engine}: {row['reason']}")


if __name__ == "__main__":
    main()
