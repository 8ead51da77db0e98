"""Draws the training speeds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.training import PEERS, rates


def draw(record: dict[str, Any], path: Path) -> None:
    """`record` is the content of training.json."""
    import matplotlib
    from matplotlib.figure import Figure

    results = record["results"]
    figure = Figure(figsize=(8, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (corpus, result) in zip(panels, results.items(), strict=True):
        speeds = rates(result)
        for place, name in enumerate(result["runs"]):
            if name not in speeds:
                panel.text(0, place, " failed", va="center")
                continue
            median, low, high = speeds[name]
            colour = "#a0a4a8" if name in PEERS else "#1f6fb2"
            panel.barh(place, median, 0.65, xerr=[[median - low], [high - median]], color=colour)
            panel.text(high, place, f" {median:.1f}", va="center")
        panel.set_yticks(range(len(result["runs"])), list(result["runs"]))
        panel.set(title=f"{corpus} clips", xlabel="seconds of audio a second")
        panel.set_ylim(len(result["runs"]) - 0.5, -0.5)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Fine-tuning in {record['precision']} on {record['machine']['device']}")
    # Text stays text, which keeps the file small, and equal figures give equal files.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "w2v_plugin"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
