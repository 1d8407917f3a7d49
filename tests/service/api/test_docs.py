from urllib.parse import urlsplit

from tests.support.browser import chromium, open_page


def test_the_docs_page_works_with_nothing_from_outside_the_service(site):
    with site.listening() as url, chromium() as browser:
        page, troubles = open_page(browser, "about:blank")
        hosts = set()
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        page.goto(f"{url}/docs")
        page.get_by_text("List Secrets").click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()
        assert "WANDB_API_KEY" in page.locator(".live-responses-table .highlight-code").inner_text()
        assert (troubles, hosts - {""}) == ([], {urlsplit(url).netloc})
        assert page.request.get(f"{url}/redoc").status == 404
