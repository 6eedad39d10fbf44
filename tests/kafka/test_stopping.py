"""A process that is told to stop does not wait for a broker that has gone."""

from contextlib import closing

import pytest

from ftrl_stream.config import parse_settings
from ftrl_stream.kafka import log
from ftrl_stream.kafka.checkpoints import newest_checkpoint
from ftrl_stream.kafka.clients import Cluster
from ftrl_stream.kafka.embedded import embedded_broker
from ftrl_stream.kafka.faults import StoppedError
from ftrl_stream.kafka.versions import Catalogue, Entry, describe


def test_waits_for_offsets_records_and_a_checkpoint_end_with_a_stop(monkeypatch):
    with embedded_broker() as address:
        settings = parse_settings({"kafka.bootstrap_servers": address})
        cluster = Cluster(settings.kafka, embedded=True)
        topic = log.TopicLog(cluster, settings.impressions)
    catalogue = Catalogue(False)
    for offset, record in enumerate(Entry("version", 1).records(describe(1, b"model", 0), b"model")):
        catalogue.add(record, offset)
    monkeypatch.setattr(log, "_TIMEOUT_S", 0.2)
    cluster.stop.set()
    with closing(topic), closing(topic.peeker()) as peeker:
        with pytest.raises(StoppedError):
            topic.starts()
        with pytest.raises(StoppedError):
            list(peeker.peek({0: 0}))
    with pytest.raises(StoppedError):
        newest_checkpoint(cluster, "checkpoints", catalogue, None)
