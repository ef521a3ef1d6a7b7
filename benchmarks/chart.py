"""The chart of the `peers` section."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.guards import OURS
from benchmarks.ledger import SHAPES

OUR_COLOUR, PEER_COLOUR = "#1f6fb2", "#a3a9b0"


def draw(added, replays, path):
    """`added` and `replays` map (shape, guard) to seconds."""
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    figure.suptitle("Median time on PostgreSQL, in milliseconds (shorter is better)")
    grid = figure.subplots(len(SHAPES), 2, sharex=True, sharey="row")
    for (left, right), shape in zip(grid, SHAPES, strict=True):
        _bars(left, "Added to a first request", shape, added)
        _bars(right, "A whole replay", shape, replays)
        left.invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "flask_idem"}):  # the same figures, the same file
        figure.savefig(path, metadata={"Date": None})


def _bars(axes, title, shape, seconds):
    guards = [guard for measured, guard in seconds if measured == shape]
    bars = axes.barh(
        guards,
        [seconds[shape, guard] * 1000 for guard in guards],
        color=[OUR_COLOUR if guard in OURS else PEER_COLOUR for guard in guards],
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_title(f"{title}\n(the view {shape})", loc="left", fontsize="medium")
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
