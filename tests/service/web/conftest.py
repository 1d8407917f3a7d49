import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with chromium() as opened:
        yield opened
