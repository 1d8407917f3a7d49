"""The screens that show how often models are right. The test plays the workers."""

import pytest
from playwright.sync_api import expect

from mixtune.runs.summary import Metric, SourceSummary, Summary
from mixtune.spec import parse_spec
from tests.service.evaluations import finish
from tests.service.site import spec
from tests.service.web.visit import JOB_NAME, Visit

pytestmark = pytest.mark.timeout(300)


def trained(site, name, accuracy, loss):
    job_id = site.start(name=name)
    site.succeed(job_id)
    site.run(job_id).write_spec(parse_spec(spec(name=name)))
    metrics = {"accuracy": Metric(before=0.1, after=accuracy, rows=200, sampled_from=3080)}
    losses = {"eval_loss_before": 2, "eval_loss_after": loss, "metrics": metrics}
    client = SourceSummary(
        requested_share=1, realized_share=1, skipped={}, examples=1, tokens=1, loss_tokens=1, passes=1, **losses
    )
    site.run(job_id).write_summary(
        Summary(status="succeeded", stop_reason="steps", steps=10, sources={"client": client})
    )
    return job_id


def test_jobs_lead_with_accuracy_and_one_is_evaluated_against_its_base(browser, site):
    lower_loss, more_right = trained(site, "lower loss", 0.7, 0.5), trained(site, JOB_NAME, 0.9, 1)
    with site.listening() as url, Visit(browser, url) as visit:
        page = visit.page
        expect(page.locator("#rows tr").first).to_contain_text("Accuracy 10.0% → 90.0%")
        visit.go(f"/compare?jobs={lower_loss},{more_right}")
        expect(page.locator("#ranking tbody tr").first).to_contain_text(f"{JOB_NAME}SucceededHighest 10.0% → 90.0%")

        visit.go(f"/evaluations?job={more_right}")
        expect(page.locator("#models span")).to_have_text(["tests/model", f"the result of {JOB_NAME}"])
        page.locator("#data").set_input_files({"name": "<b>test.csv", "mimeType": "text/csv", "buffer": b"q,a\n1,2\n"})
        page.locator("#shots").fill("4")
        visit.press("Start")
        page.wait_for_url("**/evaluations/job-*")
        job = site.job(page.url.rpartition("/")[2])
        assert (job.spec["models"], job.spec["shots"]) == ([{"path": "tests/model"}, {"path": f"job:{more_right}"}], 4)
        expect(page.locator("h1")).to_have_text("<b>test.csv")

        site.reconcile()
        finish(site, job.id, JOB_NAME)
        scores, answers = (page.locator("#result tbody").nth(index) for index in (0, 1))
        expect(scores.locator("tr").nth(1)).to_contain_text(f"{JOB_NAME}90.0% 83.0% to 96.0%+65.0 (+54.0 to +75.0)")
        expect(page.locator("#result h2").first).to_have_text("On a random 80 of 3,080 rows")
        expect(answers.locator("td.good")).to_have_text(JOB_NAME)
        expect(page.locator("#result :is(img, b)")).to_have_count(0)
        with page.expect_download() as download:
            visit.press("Download answers")
        assert download.value.path().read_bytes() == (site.run(job.id).location / "predictions.jsonl").read_bytes()
        page.set_viewport_size({"width": 360, "height": 740})
        assert not visit.overflows()

        visit.go("/evaluations")
        expect(page.locator("#listing a")).to_have_text("<b>test.csv")
        assert not visit.overflows()
        assert visit.troubles == []
