import pytest

from tests.kafka.models import cluster_at
from tests.topics import QUICK_COMPACTION


@pytest.fixture
def cluster(kafka):
    return cluster_at(kafka.address)


@pytest.fixture
def name(kafka):
    """A model whose topics exist, and are compacted as fast as the cleaner can."""
    name = kafka.name("model")
    for kind in ("snapshots", "checkpoints"):
        kafka.topic(name=f"{name}.{kind}", config=QUICK_COMPACTION)
    return name
