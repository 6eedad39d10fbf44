import pytest

from ftrl_stream.formats.snapshot import encode_snapshot
from ftrl_stream.serving.scorer import Scorer
from tests.serving.models import CONSTANTS, Trainer, traffic


@pytest.fixture(scope="session")
def snapshot():
    """A model whose examples all had five constant fields. Making it compiles the kernels for the servers."""
    snapshot = Trainer().learn(*traffic(20_000, **CONSTANTS)).snapshot()
    Scorer(snapshot).score([b"{}"])
    return snapshot


@pytest.fixture(scope="session")
def model_file(snapshot, tmp_path_factory):
    path = tmp_path_factory.mktemp("serving") / "model"
    path.write_bytes(encode_snapshot(snapshot))
    return path
