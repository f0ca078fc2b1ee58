"""The error-by-depth plot, tied to a table of layers and to the chosen layer's tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from matplotlib.figure import Figure

from workbench import plots
from workbench.plots import selection
from workbench.plots.canvas import floats
from workbench.plots.depth import layer_tables
from workbench.results.investigation import Investigation
from workbench.ui.calls import Call, Variable
from workbench.ui.controls import choice, slices
from workbench.ui.pictures import ClickArea, Gallery, place, plot
from workbench.ui.state import PanelState
from workbench.ui.views import go_on

MOST_ROWS = 300
_MOST_SPOTS = 200
_SEARCHED = ("index", "op", "module", "shape", "dtype", "source")


def view(state: PanelState, gallery: Gallery, name: Variable[Investigation]) -> dict[str, object]:
    inv = name.value
    tables = {selection.place(inv, table.backend, table.stage): table for table in layer_tables(inv)}
    if not tables:
        return {"table": None}
    which = choice(state, "look.table", "of", tables)
    table = tables[which.value]
    rows = table.rows
    suspects = [position for position, row in enumerate(rows) if row.get("suspect")]
    layer = choice(state, "look.layer", "layer", range(len(rows)), suspects[0] if suspects else len(rows) - 1)
    row = rows[layer.position]
    index = row["index"] if type(row.get("index")) is int else layer.position

    words = state.text("look.search").lower().split()
    found = [
        position
        for position in (suspects if state.text("look.suspects") else range(len(rows)))
        if all(word in " ".join(str(rows[position].get(key, "")) for key in _SEARCHED).lower() for word in words)
    ]
    nearest = sorted(sorted(found, key=lambda position: abs(position - layer.position))[:MOST_ROWS])

    depth = plot(plots.error_by_depth, name, backend=table.backend, stage=table.stage, layer=index)
    context = {
        "table": table,
        "which": which,
        "depth": gallery.draw(depth, "Error against depth", spots=lambda figure: _spots(figure, rows)),
        "rows": {position: rows[position] for position in nearest},
        "found": len(found),
        "chosen": layer.position,
        "row": row,
        "index": index,
        "target": go_on.target_of(inv, table.backend, table.stage),
        "tensors": None,
    }
    if (output := selection.tensor(inv, row.get("tensor"))) is None:
        return context
    cuts = slices(state, "look.tensor", output.shape)
    pair = [
        Call(f"{name.text}.tensor", inv.tensor, row[key]) if selection.tensor(inv, row.get(key)) is not None else None
        for key in ("expected", "tensor")
    ]
    title = f"{selection.backend_name(inv, table.backend)} · layer {index}"
    call = plot(plots.side_by_side, *pair, **{one.label: one.value for one in cuts}, title=title)
    return context | {"cuts": cuts, "tensors": gallery.draw(call, "The layer's output")}


def _spots(figure: Figure, rows: Sequence[dict[str, object]]) -> Iterator[ClickArea]:
    """A strip for each layer. Where they would be too thin to hit, a strip goes to the worst of several."""
    axes, step = figure.axes[-1], -(-len(rows) // _MOST_SPOTS)
    xs, ratios = floats(row.get("index") for row in rows), floats(row.get("own_ratio") for row in rows)
    box, top = axes.get_position(), 100 * (1 - figure.axes[0].get_position().y1)
    for start in range(0, len(rows), step):
        group = range(start, min(start + step, len(rows)))
        worst = max(group, key=lambda position: (bool(rows[position].get("suspect")), ratios[position]))
        left = max(place(axes, xs[group[0]] - 0.5, 1)[0], 100 * box.x0)
        right = min(place(axes, xs[group[-1]] + 0.5, 1)[0], 100 * box.x1)
        title = " ".join(str(rows[worst].get(key, "")) for key in ("index", "op", "module"))
        yield ClickArea(left, top, right - left, 100 * (1 - box.y0) - top, title.strip(), worst)
