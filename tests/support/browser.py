"""The machine's own Chromium, driven by Playwright."""

from contextlib import contextmanager

from tests.support.programs import require

# Playwright turns off most of what Chromium fetches by itself. With these, it resolves no name but loopback's.
_ARGUMENTS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium():
    """A Playwright `Browser`. Keep it for a package at most: while it is open, its thread has a running event loop."""
    program = require("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_ARGUMENTS, timeout=300_000)
        try:
            yield browser
        finally:
            browser.close()


def open_page(browser, url, **options):
    """The page, and a list that gets its script errors, console errors and dialogs. `options` are `new_page`'s."""
    page, troubles = browser.new_page(**options), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: troubles.append(str(error)))
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("dialog", lambda dialog: (troubles.append(f"dialog: {dialog.message}"), dialog.dismiss()))
    page.goto(url)
    return page, troubles
