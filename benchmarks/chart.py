"""A run's results as one picture: a panel for each table, with bars relative to the best in each row."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import Row, figure, sections
from .systems import FUNCTIONS, OURS, SYSTEMS

COLOURS = {
    OURS: "#2563eb",
    FUNCTIONS: "#7aa2f7",
    "dbos": "#475569",
    "langgraph": "#a8b3c4",
    "huey": "#a8b3c4",
    "pgqueuer": "#a8b3c4",
}


def draw(results: dict, path: Path) -> None:
    panels = sections(results)
    columns = len({section[0].store for section in panels.values()})
    heights = [len(section) + 0.4 for section in list(panels.values())[::columns]]
    picture = Figure(figsize=(6 * columns, 0.85 * sum(heights) + 0.3), layout="constrained")
    grid = picture.subplots(len(heights), columns, height_ratios=heights, squeeze=False)
    for axes, (title, section) in zip(grid.flat, panels.items(), strict=True):
        axes.set_title(title, loc="left", fontweight="bold")
        draw_panel(axes, section)
    picture.supxlabel(f"Fully synced. {results['hardware']}.", fontsize=8, color="#475569")
    # Without a fixed salt and date, the same figures would give a different file each time.
    with matplotlib.rc_context({"svg.hashsalt": "queuety", "svg.fonttype": "none"}):
        picture.savefig(path, metadata={"Date": None})


def draw_panel(axes, section: list[Row]) -> None:
    y = 0.0
    for row in section:
        unit = row.workload.unit + (", lower is better" if row.workload.lower_is_better else "")
        axes.text(0, y, f"{row.workload.title} ({unit})", fontsize=9, va="center")
        longest = max(filter(None, row.values.values()), default=1)
        for system, value in row.values.items():
            y += 1
            label = f"{SYSTEMS[system].title} {figure(value)}"
            if system in row.marked:
                label += " (smaller backlog)"
            if system == OURS and row.ratio:
                label += f" ({row.ratio:.1f}x)"
            bars = axes.barh(y, (value or 0) / longest, height=0.8, color=COLOURS[system])
            axes.bar_label(bars, [label], padding=4, fontsize=8)
        y += 1.6
    axes.set(xlim=(0, 1.5), ylim=(y - 0.8, -0.6))
    axes.set_axis_off()
