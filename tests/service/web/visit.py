"""A person at the page."""

import io
import tarfile
from urllib.parse import urlsplit

from playwright.sync_api import expect
from ruamel.yaml import YAML

from tests.support.browser import open_page

JOB_NAME = '<img src=x onerror="alert(1)"> & <b>co</b>'
SOURCE_NAME = "<i>faq</i> &amp; %{y}"

_DROP = """(target, files) => {
  const dataTransfer = new DataTransfer();
  for (const [name, text] of files) dataTransfer.items.add(new File([text], name));
  target.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def model_archive(name):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        member = tarfile.TarInfo("config.json")
        member.size = 2
        archive.addfile(member, io.BytesIO(b"{}"))
    return {"name": name, "mimeType": "application/x-tar", "buffer": content.getvalue()}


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

    def drop(self, selector, *files):
        """Each file is its name and its text."""
        self.page.locator(selector).evaluate(_DROP, [list(file) for file in files])
        expect(self.page.locator("#readiness")).not_to_contain_text("being uploaded")

    def yaml(self):
        """The New job screen's YAML, once it holds every edit."""
        self.page.wait_for_selector("#editor[aria-busy=false]")
        return self.page.locator("#yaml").input_value()

    def spec(self):
        return YAML(typ="safe", pure=True).load(self.yaml())

    def start(self):
        """Starts the job on the New job screen, and gives its id."""
        self.page.locator("#start").press("Enter")
        self.page.wait_for_url("**/jobs/job-*")
        return self.page.url.rpartition("/")[2]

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
