"""Counts the matches of Quix Streams' join. Arguments: broker, impressions, clicks, window in ms, records."""

import json
import sys
import uuid

from quixstreams import Application

broker, impressions, clicks = sys.argv[1:4]
window_ms, unread = map(int, sys.argv[4:6])
positives = 0


def count_match(_):
    global positives
    positives += 1


def count_record(*_):
    global unread
    unread -= 1
    if not unread:
        app.stop()


app = Application(
    broker,
    consumer_group=f"bench-{uuid.uuid4()}",
    auto_offset_reset="earliest",
    use_changelog_topics=False,
    on_message_processed=count_record,
    loglevel="WARNING",
)
left, right = (app.dataframe(app.topic(name, value_deserializer="str")) for name in (impressions, clicks))
# Its left join gives a negative at once, before the click can come, so this is the inner join.
joined = left.join_interval(right, on_merge=lambda *_: True, grace_ms=window_ms, forward_ms=window_ms)
joined.update(count_match)
app.run()
print(json.dumps({"positives": positives}))
