"""A person at the page."""

from urllib.parse import urlsplit

from tests.support.browser import open_page

JOB_NAME = '<img src=x onerror="alert(1)"> & <b>co</b>'
SOURCE_NAME = "<i>faq</i> &amp; %{y}"


class Visit:
    def __init__(self, browser, url, path="/", **options):
        self.url, self.requested = url, []
        self.page, self.troubles = open_page(browser, "about:blank", **options)
        self.page.on("request", lambda request: self.requested.append(request.url))
        self.go(path)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        print(self.troubles)
        self.page.context.close()

    def go(self, path):
        self.page.goto(self.url + path)

    def press(self, name):
        """By keyboard."""
        self.page.get_by_role("button", name=name, exact=True).press("Enter")

    def curves(self, chart):
        """The steps and values that the chart holds, once it is drawn."""
        plot = self.page.locator(f"#{chart} .js-plotly-plot")
        return plot.evaluate("plot => plot.data.map(trace => [trace.x, trace.y])")

    def wait_for_step(self, step):
        while self.page.locator("#loss .js-plotly-plot").evaluate("plot => plot.data[0].x.at(-1)") < step:
            assert self.page.locator("#status").inner_text() != "Failed", self.page.locator("#reason").inner_text()
            self.page.wait_for_timeout(200)

    def other_hosts(self):
        hosts = {urlsplit(url.removeprefix("blob:")).netloc for url in self.requested}
        return hosts - {urlsplit(self.url).netloc}

    def overflows(self):
        return self.page.evaluate("document.documentElement.scrollWidth > innerWidth")
