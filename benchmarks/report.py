"""Results as Markdown."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from benchmarks.measuring import Contender, Run

LOGLOSS_TOLERANCE = 0.005


class Comparison(NamedTuple):
    """Contenders that do the same work. The first is ours."""

    contenders: Sequence[Contender]
    events: int
    positives: int


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def spread(figures: Sequence[float]) -> str:
    return f"{median(figures):.2f} ({min(figures):.2f} to {max(figures):.2f})"


def megabytes(sizes_bytes: Sequence[float]) -> str:
    return f"{median(sizes_bytes) / 1e6:,.0f}"


def did_the_work(comparison: Comparison, runs: Sequence[Run], ours: Run) -> bool:
    """Whether every run has the true count of positives and our logloss, as far as it reports them."""
    return all(
        run.positives in (None, comparison.positives)
        and (run.logloss is None or abs(run.logloss / ours.logloss - 1) <= LOGLOSS_TOLERANCE)
        for run in runs
    )


def compared(comparison: Comparison, results: Sequence[Sequence[Run]]) -> str:
    header = [
        "",
        "wall s",
        "events/s",
        "time over ours",
        "CPU s",
        "peak MB",
        "disk MB",
        "positives",
        "logloss",
    ]
    our_wall_s = median(run.wall_s for run in results[0])
    rows = []
    for contender, runs in zip(comparison.contenders, results, strict=True):
        walls_s, cpus_s, memories_bytes, disks_bytes, positives, loglosses = zip(*runs, strict=True)
        same = did_the_work(comparison, runs, results[0][0])
        rows.append(
            [
                contender.name + ("" if same else " **(did other work)**"),
                spread(walls_s),
                f"{comparison.events / median(walls_s):,.0f}",
                f"{median(walls_s) / our_wall_s:.2f}",
                f"{median(cpus_s):.2f}",
                megabytes(memories_bytes),
                megabytes(disks_bytes),
                "" if positives[0] is None else f"{positives[0]:,}",
                "" if loglosses[0] is None else f"{loglosses[0]:.5f}",
            ]
        )
    return table(header, rows)
