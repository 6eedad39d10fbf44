"""`ftrl-stream replay`."""

import glob
from pathlib import Path

import click

from ftrl_stream.cli.options import OUTPUT_FILE, json_option, with_settings
from ftrl_stream.cli.results import print_summary, span_of, span_options
from ftrl_stream.config import Settings


def _expand(_context: click.Context, _option: click.Parameter, patterns: tuple[str, ...]) -> list[Path]:
    paths: list[Path] = []
    for pattern in patterns:
        if not (found := [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))):  # noqa: PTH207
            raise click.BadParameter(f"No file matches {pattern!r}.")
        paths += map(Path, found)
    return paths


@click.command()
@click.option("--impressions", multiple=True, callback=_expand, metavar="FILE", help="A path or a glob.")
@click.option("--clicks", multiple=True, callback=_expand, metavar="FILE", help="A path or a glob.")
@click.option("--labelled", multiple=True, callback=_expand, metavar="FILE", help="Rows with their label.")
@click.option("--label-field", default="click", show_default=True, help="The label of --labelled rows.")
@span_options
@click.option("--save", type=OUTPUT_FILE, help="Write the model to this file.")
@click.option("--labels-out", type=OUTPUT_FILE, help="Write each example's ID, label and probability.")
@click.option("--publish", is_flag=True, help="Publish the model to the replicas.")
@json_option
@with_settings
def replay(
    settings: Settings,
    impressions: list[Path],
    clicks: list[Path],
    labelled: list[Path],
    label_field: str,
    start_ms: int | None,
    until_ms: int | None,
    save: Path | None,
    labels_out: Path | None,
    publish: bool,
    as_json: bool,
) -> None:
    """Train on history, from the topics or from files, then exit."""
    if labelled and (impressions or clicks):
        raise click.UsageError(
            "--labelled rows need no join, so they cannot go with --impressions or --clicks."
        )
    if bool(impressions) != bool(clicks):
        raise click.UsageError("Give both --impressions and --clicks.")

    from ftrl_stream.training import replay as replaying
    from ftrl_stream.training.history import Source

    source = Source(impressions, clicks, labelled, label_field, span_of(start_ms, until_ms))
    print_summary(replaying.replay(settings, source, replaying.Outputs(save, labels_out, publish)), as_json)
