"""The whole pipeline with no broker: topics in memory, a clock that tests move, and faults from a seed."""

import bisect
import json
import math
import random

import numpy as np

from ftrl_stream.config import parse_settings
from ftrl_stream.events import END, Messages, Texts
from ftrl_stream.formats.checkpoint import CHECKPOINT, decode_checkpoint
from ftrl_stream.join.core import Join, Span
from ftrl_stream.join.trail import Position
from ftrl_stream.kafka.log import Look
from ftrl_stream.kafka.reader import Records
from ftrl_stream.reading.intake import joined_intakes
from ftrl_stream.reading.topic_stream import Reading
from ftrl_stream.reading.topics import TopicFeeder
from ftrl_stream.training.learner import Learner

T0 = 1_767_225_600_000


def impression(name, at_ms, **fields):
    return {"impression_id": str(name), "timestamp": T0 + at_ms, **fields}


click = impression


def traffic(seed, count, every_ms=10, rate=0.2, delay_ms=1000):
    """Impressions and their clicks, each in order of time. One site is clicked three times as often."""
    rng, impressions, clicks = random.Random(seed), [], []
    for index in range(count):
        site = rng.randrange(4)
        impressions.append(impression(f"i{index}", index * every_ms, site=site, ad=rng.randrange(30)))
        if rng.random() < rate * (2 if site == 0 else 2 / 3):
            clicks.append(click(f"i{index}", index * every_ms + rng.randrange(delay_ms)))
    return impressions, sorted(clicks, key=lambda event: event["timestamp"])


def before(events, at_ms):
    return [event for event in events if event["timestamp"] < T0 + at_ms]


def after(events, at_ms):
    return events[len(before(events, at_ms)) :]


class Topic:
    def __init__(self, world, name, partitions):
        self.world, self.topic, self.topic_id = world, name, name
        self.partitions = [[] for _ in range(partitions)]  # of (the time it was written, its bytes)
        self.held_back = set()  # partitions that give readers nothing
        self.reachable = True
        self.records_read = 0

    def write(self, records, partition=None, at_s=None):
        for record in records:
            value = json.dumps(record).encode() if isinstance(record, dict) else record
            number = self.world.rng.randrange(len(self.partitions)) if partition is None else partition
            self.partitions[number].append((self.world.now_s if at_s is None else at_s, value))

    def write_live(self, events):
        """Each event will turn up when the world's clock reaches its stamp."""
        for event in events:
            self.write([event], at_s=(event["timestamp"] - T0) / 1000)

    def ends(self, at_s):
        return {
            number: bisect.bisect_right(records, at_s, key=lambda record: record[0])
            for number, records in enumerate(self.partitions)
        }

    def look(self):
        at_s = math.floor(self.world.now_s)
        return Look(at_s, self.ends(at_s) if self.reachable else {})

    def reader(self):
        return _Reader(self)


class _Reader:
    def __init__(self, topic):
        self.topic, self.offsets = topic, {}

    def add(self, offsets):
        self.offsets |= offsets

    def remove(self, partitions):
        for number in partitions:
            del self.offsets[number]

    def read(self, wait):
        topic, world, found = self.topic, self.topic.world, []
        ends = topic.ends(world.now_s)
        ready = [n for n in self.offsets if self.offsets[n] < ends[n] and n not in topic.held_back]
        for number in world.rng.sample(ready, min(len(ready), 2) if topic.reachable else 0):
            start = self.offsets[number]
            self.offsets[number] = min(ends[number], start + world.rng.randint(1, world.batch))
            found += [(number, offset) for offset in range(start, self.offsets[number])]
        topic.records_read += len(found)
        world.now_s += world.tick_s if wait else 0
        values = Texts.of([topic.partitions[number][offset][1] for number, offset in found])
        partitions, offsets = np.array(found, np.int64).reshape(-1, 2).T
        return Records(Messages(values, None, np.full(len(found), T0 + 10**9)), partitions, offsets, {})

    def close(self):
        pass


class World:
    def __init__(self, seed=0, partitions=(1, 1), batch=200, tick_s=0.25, spare=300, model=None, **join):
        self.rng, self.now_s = random.Random(seed), 0.0
        self.batch, self.tick_s, self.spare = batch, tick_s, spare
        self.settings = parse_settings(
            {"join": join, "features.bits": 12, "model": {"l1": 0.1, **(model or {})}}
        )
        self.impressions = Topic(self, "impressions", partitions[0])
        self.clicks = Topic(self, "clicks", partitions[1])
        self.labels, self.probabilities = [], []  # (ID, label), and what each was predicted to be
        self.rejected = []
        self.has_old_data = True  # else the stamps are those of the world's own clock
        self.saved = None  # the last checkpoint, and how many labels there were then

    def start(self, until_ms=None, ended=False):
        """Start a trainer, from the last checkpoint if there is one. `ended`: the topics are complete."""
        saved, kept = self.saved or (None, 0)
        saved = saved and decode_checkpoint(saved)
        del self.labels[kept:], self.probabilities[kept:]
        settings, topics = self.settings, (self.impressions, self.clicks)
        readings = [
            Reading(topic, intake, settings.join, topic.ends(math.inf) if ended else None, self._reject)
            for topic, intake in zip(topics, joined_intakes(settings, keep_ids=True), strict=True)
        ]
        until_ms = END if until_ms is None else T0 + until_ms
        positions = [dict.fromkeys(range(len(topic.partitions)), Position.at(0)) for topic in topics]
        if saved:
            self.join = Join.resume(settings.join, until_ms, saved.place.join)
            positions = [
                new | old.partitions for new, old in zip(positions, saved.place.positions, strict=True)
            ]
        else:
            self.join = Join(settings.join, Span(until_ms=until_ms))
        self.feeder = TopicFeeder(self.join, readings, positions, self.spare)
        self.feeder.wall_ms = lambda: T0 + 10**9 if self.has_old_data else T0 + int(1000 * self.now_s)
        self.learner = Learner(settings.feature_spec(), settings.model, saved)
        self.learner.observers.append(self._observe)
        return self

    def step(self):
        before_s = self.now_s
        for examples in self.feeder.step():
            self.learner.learn(examples)
        self.now_s = max(self.now_s, before_s + self.tick_s / 10)

    def run(self, seconds):
        end_s = self.now_s + seconds
        while self.now_s < end_s and not self.join.finished:
            self.step()
        return self

    def finish(self, crashes=0.0, **start):
        """Run to the end. After each step, checkpoint or crash with a chance of `crashes`."""
        self.start(**start)
        for _ in range(50_000):
            if self.join.finished:
                return self.learner.summary(self.join.dropped())
            self.step()
            if self.rng.random() < 3 * crashes:
                self.checkpoint()
            if self.rng.random() < crashes and not self.join.finished:
                self.start(**start)
                crashes *= 0.8
        raise AssertionError(f"training stalls at {self.join.frontier_ms - T0}: {self.join.review}")

    def checkpoint(self):
        self.saved = (
            CHECKPOINT.pack(self.learner.checkpoint(self.feeder.place(self.settings))),
            len(self.labels),
        )

    def assert_books_balance(self):
        join = self.join
        for books, pending in (
            (join.impressions, join.pending_impressions),
            (join.clicks, join.pending_clicks),
        ):
            assert books.read == books.used + sum(books.dropped.values()) + pending

    def _observe(self, examples, probabilities):
        self.labels += zip(
            (parts[0] for parts in examples.id_parts()), examples.rows["label"].tolist(), strict=True
        )
        self.probabilities += probabilities.tolist()

    def _reject(self, *record):
        self.rejected.append(record)
        return True


def replayed(impressions, clicks, until_ms=None, **join):
    """A world that has read these events from complete topics, and its summary."""
    world = World(batch=2000, **join)
    world.impressions.write(impressions)
    world.clicks.write(clicks)
    return world, world.finish(ended=True, until_ms=until_ms)
