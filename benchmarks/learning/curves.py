"""From the runs to curves of CER against time, the tables, and the picture."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.learning.contenders import CONTENDERS, DEMO, OURS, PEERS, SELF_TRAINED
from benchmarks.summary import Run, Spread, spread, table


class Point(NamedTuple):
    """The runs of one contender with one allowance of time, over their seeds."""

    allowed: float | None  # minutes
    minutes: Spread
    cer: Spread
    seeds: int


Curves = dict[str, list[Point]]  # by contender, with the shortest run first


def curves_of(runs: Sequence[Run]) -> dict[str, Curves]:
    """Groups the runs that finished, by corpus."""
    groups = defaultdict(list)
    for run in runs:
        if "error" not in run:
            groups[run["corpus"], run["contender"], run["minutes"]].append(run)
    corpora: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    for (corpus, name, allowed), own in groups.items():
        minutes, cer = spread(x["wall"] / 60 for x in own), spread(x["cer"] for x in own)
        corpora[corpus][name].append(Point(allowed, minutes, cer, len(own)))
        corpora[corpus][name].sort(key=lambda point: point.minutes.median)
    return corpora


def minutes_to_reach(curve: Sequence[tuple[float, float]], cer: float) -> float:
    """Returns when a curve of (minutes, CER) first falls to `cer`, or infinity.

    Between two runs it is taken as straight in the logarithm of time. Before its first it is not
    known, so that run's time is returned.
    """
    if curve and curve[0][1] <= cer:
        return curve[0][0]
    for (early, above), (late, below) in itertools.pairwise(curve):
        if below <= cer:
            return early * (late / early) ** ((above - cer) / (above - below))
    return math.inf


def _share_of_time(ours: Sequence[Point], other: Point) -> str:
    """Returns our time to another's CER as a share of its time, with the seeds' extremes."""

    def share(own: str, theirs: str) -> float:
        curve = [(x.minutes.median, getattr(x.cer, own)) for x in ours]
        return minutes_to_reach(curve, getattr(other.cer, theirs)) / other.minutes.median

    shares = Spread(share("median", "median"), share("low", "high"), share("high", "low"))
    bound = "at most " * (ours[0].cer.median <= other.cer.median)
    return f"{bound}{shares:.2f}".replace("inf", "never")


def _ratio(ours: Spread, theirs: Spread) -> str:
    ratios = ours.median / theirs.median, ours.low / theirs.high, ours.high / theirs.low
    return f"{Spread(*ratios):.2f}"


def _targets(curves: Curves) -> list[str]:
    ours = [point for point in curves.get(OURS, ()) if point.allowed]
    if not ours:
        return []
    cells = [_share_of_time(ours, curves[DEMO][0]) if curves.get(DEMO) else "", "", "", ""]
    if longest := [curves[name][-1] for name in PEERS if curves.get(name)]:
        peer = min(longest, key=lambda point: point.cer.median)
        cells[1] = _share_of_time(ours, peer)
        if own := next((x.cer for x in ours if x.allowed == peer.allowed), None):
            cells[2] = _ratio(own, peer.cer)
    if taught := curves.get(SELF_TRAINED, []):
        cells[3] = _ratio(taught[-1].cer, min(x.cer for x in ours))
    used = [y / x.allowed for x in ours + taught if x.allowed and x.allowed >= 2 for y in x.minutes]
    return [*cells, f"{min(used):.2f} to {max(used):.2f}" if used else ""]


def report(runs: Sequence[Run]) -> str:
    corpora = curves_of(runs)
    points = [
        [corpus, name, f"{x.minutes:.1f}", f"{x.cer:.1f}", str(x.seeds)]
        for corpus, curves in corpora.items()
        for name, curve in curves.items()
        for x in curve
    ]
    failed = [[x["corpus"], x["contender"], x["error"]] for x in runs if "error" in x]
    header = [
        "Corpus",
        "Time to the demo recipe's CER, over its time",
        "Time to the better peer's CER, over its time",
        "CER over that peer's, in equal time",
        "CER with --unlabelled, over the best without",
        "Time taken over --time",
    ]
    targets = table(header, ([name, *_targets(curves)] for name, curves in corpora.items()))
    figures = table(["Corpus", "Contender", "Minutes", "CER, %", "Seeds"], points + failed)
    note = "Each figure is a median, with the seeds' extremes."
    return "\n\n".join([figures, targets, note, _gains(runs)])


def _gains(runs: Sequence[Run]) -> str:
    """Returns a table of each run's error rates beside its starting model's."""
    rows = (
        [
            *(x["corpus"], x["contender"], f"{x['wall'] / 60:.1f}"),
            *(
                f"{x['before'][rate]:.1f} to {x[rate]:.1f}" if rate in x else ""
                for rate in ("cer", "wer", "general_wer")
            ),
        ]
        for x in runs
        if "before" in x and "error" not in x
    )
    return table(["Corpus", "Contender", "Minutes", "CER", "WER", "WER on general English"], rows)


def draw(runs: Sequence[Run], title: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    corpora = curves_of(runs)
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    panels = figure.subplots(1, len(corpora), sharex=True, squeeze=False)[0]
    styles = dict(
        zip(CONTENDERS, ("C0o-", "C4v-", "C9P-", "C0x", "C2s", "C1D-", "C7^-"), strict=True)
    )
    legend = {}
    for panel, (corpus, curves) in zip(panels, corpora.items(), strict=True):
        for name, curve in curves.items():
            minutes, (cer, low, high) = (
                [x.minutes.median for x in curve],
                zip(*(x.cer for x in curve), strict=True),
            )
            (legend[name],) = panel.plot(minutes, cer, styles[name], markersize=5)
            panel.vlines(minutes, low, high, color=legend[name].get_color())
        panel.set(title=corpus.capitalize(), xlabel="minutes", xscale="log", yscale="log")
        for axis, ticks in (
            (panel.xaxis, (1, 2, 3, 5, 10, 15)),
            (panel.yaxis, (2, 3, 5, 10, 15, 20, 30, 40, 50, 70, 100)),
        ):
            axis.set_major_locator(matplotlib.ticker.FixedLocator(ticks))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(matplotlib.ticker.NullLocator())
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("character error rate, %")
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    figure.suptitle(title)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "w2v_plugin"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
