"""`python -m benchmarks`, or `make bench`."""

import compileall
import os
import platform
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click

import ftrl_stream
from benchmarks.contenders import CACHE
from benchmarks.measuring import Referee
from benchmarks.suites import SUITES, Bench


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--events", type=click.IntRange(10_000), default=1_000_000, show_default=True)
@click.option(
    "--runs", type=click.IntRange(1), default=3, show_default=True, help="Timed runs of each command."
)
@click.option("--quick", is_flag=True, help="One run on 20,000 events, to see that everything works.")
def main(suites: tuple[str, ...], events: int, runs: int, quick: bool) -> None:
    """Time ftrl-stream beside its peers in the given suites, or in all, and print Markdown."""
    if quick:
        events, runs = 20_000, 1
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}. "
        f"Interleaved runs: {runs}. Figures are medians, with the least and the most.\n"
    )
    # An install does this, and the peers' had it done. An editable one may be left without.
    compileall.compile_dir(Path(ftrl_stream.__file__).parent, quiet=1)
    CACHE.mkdir(parents=True, exist_ok=True)
    with ExitStack() as resources:
        # The inputs take gigabytes, and the system's temporary folder may be in memory.
        folder = resources.enter_context(tempfile.TemporaryDirectory(prefix="inputs-", dir=CACHE))
        bench = Bench(Path(folder), events, Referee(runs), resources)
        for name in suites or SUITES:
            SUITES[name](bench)
    if bench.mismatches:
        sys.exit(f"The sides did not do the same work in: {'; '.join(bench.mismatches)}.")


main()
