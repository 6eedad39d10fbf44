"""Says why a replay has no model worth keeping, or has likely been given the wrong input."""

from ftrl_stream.config import Settings
from ftrl_stream.errors import FtrlError
from ftrl_stream.events import Array, Events
from ftrl_stream.features.recent import newest_texts
from ftrl_stream.join.core import Span
from ftrl_stream.logs import log
from ftrl_stream.reading.explaining import fields_seen
from ftrl_stream.reading.misses import many_miss, nearest_cause
from ftrl_stream.replay.history import History, Source
from ftrl_stream.training.learner import Drops, Summary

_MESSAGES_SHOWN = 5
_JOIN_HINT = (
    "Check that impressions and clicks are not swapped and cover the same time, that clicks.id_field holds "
    "the impressions' IDs, that both streams' times are in the same zone, and that join.window covers the "
    "clicks' delays."
)


class TokenWatch:
    """A learner's observer."""

    saw_any = False

    def __call__(self, examples: Events, _probabilities: Array) -> None:
        self.saw_any = self.saw_any or examples.token_count > 0


def judge(summary: Summary, history: History, source: Source, settings: Settings, has_tokens: bool) -> None:
    """Raises `FtrlError` if there was no positive or no token. Warns if many clicks are unmatched."""
    if not summary.positives:
        raise FtrlError(_why_no_positive(summary, history, source, settings))
    unmatched, matched = summary.dropped["clicks"].get("unmatched", 0), history.matched_clicks
    if many_miss(unmatched, matched):
        hint = _join_hint(history, settings)
        log.warning("many clicks match no impression", unmatched=unmatched, matched=matched, hint=hint)
    if not has_tokens:
        raise FtrlError(
            f"None of the {summary.examples:,} examples has a feature, so the model would be a constant. "
            "Change features.include or [features.fields]. The ID, the time and the label are no features.\n"
            + fields_seen(newest_texts(history.intakes[0].recent, _MESSAGES_SHOWN))
        )


def _why_no_positive(summary: Summary, history: History, source: Source, settings: Settings) -> str:
    if complaints := [complaint for intake in history.intakes if (complaint := intake.complaint())]:
        return "\n".join(complaints)
    # With join.distributed, workers read the impressions, and their intake here sees none.
    intake = history.intakes[-1 if summary.examples else 0]
    if not intake.has_read and not summary.dropped[intake.section]:
        option = "--labelled" if source.labelled else f"--{intake.section}"
        if source.paths:
            return f"The input of {option} is empty.\nGive files that hold events."
        topic, setting = f'The topic "{intake.stream.topic}"', f"{intake.section}.topic"
        if history.span == Span():
            return f"{topic} is empty.\nCheck {setting}, and its producer."
        return f"{topic} is empty in this range.\nCheck {setting}, --from and --until."
    dropped = _in_words(summary.dropped)
    if not summary.examples and "click_outage" not in summary.dropped["impressions"]:
        return f"There was nothing to learn.{dropped}\nCheck the input, --from and --until."
    hint = "Check --label-field." if source.labelled else _join_hint(history, settings)
    return f"None of the {summary.examples:,} examples is positive: no click, so no model.{dropped}\n{hint}"


def _join_hint(history: History, settings: Settings) -> str:
    impressions, clicks = history.intakes
    return nearest_cause(settings, impressions.first, clicks.first) or _JOIN_HINT


def _in_words(dropped: Drops) -> str:
    parts = [
        f"{count:,} {stream} as {reason}"
        for stream, drops in dropped.items()
        for reason, count in drops.items()
    ]
    return f" Dropped: {', '.join(parts)}." if parts else ""
