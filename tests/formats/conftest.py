import pytest

from tests.formats.registry import Registry


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry
