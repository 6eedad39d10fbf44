"""`python -m benchmarks.quality`, or `make quality`."""

from pathlib import Path

import click

from benchmarks import quality_long, quality_peers

ON_DATA = {"peers": quality_peers.peers, "defaults": quality_peers.defaults}
SIMULATED = {
    "crosses": quality_long.crosses,
    "negatives": quality_long.negatives,
    "shift": quality_long.shift,
    "churn": quality_long.churn,
    "late": quality_long.late,
}


@click.command()
@click.argument("experiments", nargs=-1, type=click.Choice([*ON_DATA, *SIMULATED]))
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help=f"A folder with any of {', '.join(quality_peers.FILES.values())}.",
)
def main(experiments: tuple[str, ...], data: Path | None) -> None:
    """Measure how well models learn, and print Markdown. With no experiment given, `peers`."""
    for name in experiments or ["peers"]:
        print(f"## {name}\n\n{ON_DATA[name](data) if name in ON_DATA else SIMULATED[name]()}", flush=True)


main()
