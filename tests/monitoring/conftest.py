from tests.training.conftest import new_site, site  # noqa: F401
