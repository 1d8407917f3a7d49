import pytest

from tests.service.site import Site
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'test.db'}"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def make_site(tmp_path):
    sites = []

    def make(**settings):
        sites.append(Site(tmp_path / "home", **settings))
        return sites[-1]

    yield make
    for site in sites:
        site.store.database.close()


@pytest.fixture
def site(make_site):
    return make_site(allowed_webhooks="https://hooks.example")  # No loop runs here that would send to it.


@pytest.fixture
def http(site):
    with site.http() as client:
        yield client
