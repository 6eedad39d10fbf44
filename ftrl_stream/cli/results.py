"""What `train` and `replay` share: the range that they take, and the summary that they print."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import click
import msgspec

from ftrl_stream.cli.options import TIME

if TYPE_CHECKING:
    from ftrl_stream.join.core import Span
    from ftrl_stream.training.learner import Summary


def span_options(command: Callable[..., None]) -> Callable[..., None]:
    start = click.option("--from", "start_ms", type=TIME, help="The first time of impressions to learn.")
    until = click.option("--until", "until_ms", type=TIME, help="Exit before the impressions of this time.")
    return start(until(command))


def span_of(start_ms: int | None, until_ms: int | None) -> "Span":
    from ftrl_stream.events import BEGINNING, END
    from ftrl_stream.join.core import Span

    span = Span(BEGINNING if start_ms is None else start_ms, END if until_ms is None else until_ms)
    if span.start_ms >= span.until_ms:
        raise click.UsageError("--from must be before --until.")
    return span


def print_summary(summary: "Summary", as_json: bool) -> None:
    if as_json:
        click.echo(msgspec.json.encode(summary))
        return
    lines = msgspec.structs.asdict(summary)
    for stream, drops in lines.pop("dropped").items():
        lines[f"dropped {stream}"] = ", ".join(f"{count:,} {reason}" for reason, count in drops.items()) or 0
    for name, value in lines.items():
        text = (
            f"{value:.5f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value
        )
        click.echo(f"{name.replace('_', ' '):<21}{text or 'undefined'}")
