"""The newest of the raw messages that are kept to name tokens and to take means."""

from collections.abc import Sequence

from ftrl_stream.events import Messages

RECENT_MESSAGES = 10_000


def newest_batches(recent: Sequence[Messages], count: int) -> list[Messages]:
    """The last `count` messages of `recent`, whose oldest batch is first, with the newest batch first."""
    batches = []
    for messages in reversed(recent):
        if count <= 0:
            break
        batches.append(messages.take(slice(-count, None)))
        count -= len(messages.values.starts)
    return batches


def newest_texts(recent: Sequence[Messages], count: int) -> list[bytes]:
    batches = (messages.values for messages in newest_batches(recent, count))
    return [texts.item(index) for texts in batches for index in range(len(texts.starts))]
