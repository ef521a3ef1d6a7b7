"""The chart of the `peers` section."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.guards import OURS
from benchmarks.ledger import ENDS

OUR_COLOUR, PEER_COLOUR = "#1f6fb2", "#a3a9b0"
TITLES = {"Added": "added to a first request", "Replay": "a whole replay"}


def draw(times, path):
    """`times[distance][measure]` maps (shape, guard) to seconds."""
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.1, w_pad=0.1)
    figure.suptitle(f"Median milliseconds on PostgreSQL, for a view that {ENDS}")
    grid = figure.subplots(len(times), len(TITLES), sharex="row", sharey=True)
    for row, distance in zip(grid, times, strict=True):
        for axes, (measure, title) in zip(row, TITLES.items(), strict=True):
            _bars(axes, f"{distance.capitalize()}: {title}", times[distance][measure])
    grid[0][0].invert_yaxis()
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "flask_idem"}):  # the same figures, the same file
        figure.savefig(path, metadata={"Date": None})


def _bars(axes, title, seconds):
    guards = [guard for shape, guard in seconds if shape == ENDS]
    bars = axes.barh(
        guards,
        [seconds[ENDS, guard] * 1000 for guard in guards],
        color=[OUR_COLOUR if guard in OURS else PEER_COLOUR for guard in guards],
    )
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_title(title, loc="left", fontsize="medium")
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
