from playwright.sync_api import expect

from mixtune.runs.summary import GgufSummary
from tests.service.api.test_exports import PUSHED, finished, run_tasks
from tests.service.web.visit import Visit
from tests.support.programs import wait_until


def test_a_finished_jobs_page_downloads_gguf_and_pushes(browser, site):
    job_id = finished(site)
    run, gguf = site.run(job_id), GgufSummary(file="model-f16.gguf", quantize="f16", bytes=1)
    (run.gguf / gguf.file).write_bytes(b"GGUF of this job")
    run.write_summary(run.read_summary().model_copy(update={"gguf": gguf}))
    with site.listening() as url, Visit(browser, url, f"/jobs/{job_id}") as visit:
        page = visit.page
        visit.press("Download GGUF")
        page.get_by_label("Type").select_option("f16")
        with page.expect_download() as download:
            visit.press("Download")
        assert b"GGUF of this job" in download.value.path().read_bytes()

        visit.press("Push to the Hub")
        page.get_by_label("Repository").fill("acme/bot")
        visit.press("Push")
        wait_until(lambda: run_tasks(site, 2, stderr="Error: <b>No token.</b>"))
        expect(page.locator("#refusal")).to_have_text("<b>No token.</b>")
        visit.press("Push to the Hub")
        visit.press("Push")
        (command,) = wait_until(lambda: run_tasks(site, stdout=PUSHED.model_dump_json()))
        assert command[3:] == ["acme/bot", "--json"]
        expect(page.locator("#pushed")).to_have_text("On the Hub, private: acme/bot.")
        assert visit.troubles == []
