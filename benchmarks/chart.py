"""Draws the README's chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.figures import number

OURS, OTHERS, INK = "#1f6feb", "#afb8c1", "#24292f"


def draw(panels: Mapping[str, Mapping[str, float]], caption: str, file: Path) -> None:
    """One panel of bars for each figure. Axes are linear and start at zero, so lengths compare."""
    figure = Figure(figsize=(10, 4), layout="constrained", facecolor="white")
    figure.get_layout_engine().set(h_pad=0.12, w_pad=0.15)  # type: ignore[union-attr, call-arg]
    for axes, (title, values) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        colours = [OURS if peer == "llama-gateway" else OTHERS for peer in values]
        bars = axes.barh(list(values), list(values.values()), color=colours, height=0.65)
        axes.bar_label(bars, [number(value) for value in values.values()], padding=4, color=INK, size=11)
        axes.set_title(title, loc="left", color=INK, size=12, weight="bold")
        axes.set(xlim=(0, max(values.values()) * 1.2), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0, labelcolor=INK, labelsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.spines["left"].set_color(OTHERS)
    figure.supxlabel(f"Shorter is better. {caption}", color="#57606a", size=9)
    file.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "overhead"}):  # the same numbers give the same file
        figure.savefig(file, metadata={"Date": None})
