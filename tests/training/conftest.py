import pytest

from tests.commands import Site


@pytest.fixture
def new_site(request, tmp_path):
    def make(partitions=(3, 2), kafka=None):
        site = Site(kafka or request.getfixturevalue("kafka"), tmp_path, partitions)
        request.addfinalizer(site.close)
        return site

    return make


@pytest.fixture
def site(new_site):
    return new_site()
