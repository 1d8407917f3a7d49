"""The page in Chromium, against the real API. The test plays the driver, so no Ray is needed."""

import re
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from mixtune.runs.events import EvalEvent, NoticeEvent, SourceEval, StatusEvent
from mixtune.spec import parse_spec
from mixtune_service.inputs import located
from tests.service.site import step
from tests.service.web.visit import JOB_NAME, SOURCE_NAME, Visit
from tests.support.programs import free_port, wait_until

pytestmark = pytest.mark.timeout(300)

PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
SOURCES = [
    {"name": SOURCE_NAME, "path": "hf://datasets/a/b"},
    {"name": "web", "path": "hf://datasets/a/c", "replay": True},
]


def steps(*numbers, **changes):
    events = [step(number, loss=1 / number) for number in numbers]
    return [one.model_copy(update={"sources": {SOURCE_NAME: one.sources["client"]}, **changes}) for one in events]


def evaluation(at, own, general):
    losses = {SOURCE_NAME: own, "web": general}
    return EvalEvent(step=at, sources={name: SourceEval(loss=loss, loss_tokens=9) for name, loss in losses.items()})


def tell(site, job_id, *events):
    site.store.events.append(job_id, site.write(job_id, *events))


def inspect_for_real(site):
    from mixtune_data.inspection import inspect_data

    task = wait_until(lambda: site.store.tasks.lease("inspection", time.time()), 60, "an inspection")
    result, _ = inspect_data(located(parse_spec(task.arguments["spec"]), site.store), 2, lambda progress: None)
    site.store.tasks.save(replace(task, status="succeeded", result=result.model_dump(mode="json")))


def test_a_spreadsheet_with_unusual_columns_becomes_a_job(browser, make_site, tiny_model, tmp_path):
    site, sheet = make_site(allowed_paths=[tiny_model]), tmp_path / "faq.csv"
    rows = [f"{n},Where is <u>pier {n}</u>?,{'' if n == 5 else f'Behind gate {n}.'}" for n in range(30)]
    sheet.write_text("\n".join(["Nr,Customer wrote,We said", *rows]))
    with site.listening() as url, Visit(browser, url) as visit:
        page, yaml = visit.page, visit.page.get_by_label("The same job as YAML")
        page.get_by_role("link", name="Start with a file").click()
        page.locator("#files").set_input_files(sheet)
        expect(page.locator("#sources")).to_contain_text("faq.csv")
        visit.press("Check the data")
        expect(page.locator("#model-error")).to_have_text("model is missing.")
        expect(page.locator("#model")).to_be_focused()
        page.keyboard.insert_text(str(tiny_model))

        visit.press("Check the data")
        inspect_for_real(site)
        page.get_by_label("Question column of faq").select_option("Customer wrote")
        page.get_by_label("Answer column of faq").select_option("We said")
        visit.press("Check again")
        inspect_for_real(site)
        sample = page.locator(".sample").first
        expect(sample).to_contain_text("Where is <u>pier 0</u>?")
        expect(sample.locator("mark")).to_have_text("Behind gate 0.<|im_end|>")
        expect(page.locator(".remarks")).to_contain_text("line 7")

        page.get_by_label("Fixed share").check()
        page.get_by_label("Its share of the mix").fill("25")
        expect(yaml).to_have_value(re.compile(r"weight: 0\.75.*weight: 0\.25", re.DOTALL))
        written = yaml.input_value()
        yaml.fill(f"train:\n  epochs: many\n{written}")
        expect(page.locator("#yaml-error")).to_contain_text("Line 2: train.epochs should be a number")
        expect(page.locator("#epochs-error")).to_contain_text("train.epochs should be a number")
        page.get_by_label("Epochs").fill("3")
        page.get_by_label("Forgetting budget").check()
        visit.press("Start unchecked")
        page.wait_for_url("**/jobs/job-*")
        job = site.job(page.url.rpartition("/")[2])
        assert (job.spec["train"], job.spec["mix"]) == ({"epochs": 3}, {"forgetting_budget": 0.01})
        assert job.spec["sources"][0]["columns"] == {"prompt": "Customer wrote", "answer": "We said"}
        assert [source["weight"] for source in job.spec["sources"]] == [0.75, 0.25]

        page.get_by_role("link", name="Run again with changes").click()
        expect(page.get_by_label("Epochs")).to_have_value("3")
        assert (visit.troubles, visit.other_hosts()) == ([], set())


def test_a_live_job_shows_names_as_typed_and_outlives_a_restart_of_the_service(browser, site):
    job_id, port = site.start(name=JOB_NAME, sources=SOURCES), free_port()
    tell(site, job_id, StatusEvent(status="running", step=0), evaluation(0, 2, 3), *steps(1, 2, 3))
    with site.listening(port) as url:
        visit = Visit(browser, url, f"/jobs/{job_id}")
        page = visit.page
        visit.wait_for_step(3)
        expect(page.locator("h1")).to_have_text(JOB_NAME)
        expect(page.locator("#loss .legend button")).to_have_text([SOURCE_NAME])
        # Plotly names a curve on hover only where there are several.
        page.locator("#eval-loss .nsewdrag").hover(force=True)
        expect(page.locator("#eval-loss .hoverlayer")).to_contain_text(SOURCE_NAME)
        assert visit.troubles == []

    expect(page.locator("#away")).to_be_visible()
    restart = [StatusEvent(status="restarting", reason="A node died."), StatusEvent(status="running", step=2)]
    tell(site, job_id, *restart, *steps(3, 4, skipped=True), NoticeEvent(message=JOB_NAME))
    with site.listening(port), visit:
        visit.wait_for_step(4)
        expect(page.locator("#away")).to_be_hidden()
        assert visit.curves("loss") == [[[1, 2, 3, 4], [1, 1 / 2, 1 / 3, 1 / 4]], [[2, 3, 4], [1, 1, 1]]]
        page.get_by_role("tab", name="Charts").press("ArrowRight")
        expect(page.locator("#notices-panel li").first).to_contain_text(JOB_NAME)

        site.ray.output[site.job(job_id).submission_id] = JOB_NAME
        page.get_by_role("tab", name="Logs").click()
        expect(page.locator("#logs-text")).to_have_text(JOB_NAME)
        visit.press("Cancel")
        visit.press("Cancel the job")
        expect(page.locator("#status")).to_have_text("Cancelling…")
        assert site.job(job_id).desired_state == "cancel"
        assert [trouble for trouble in visit.troubles if "net::ERR_" not in trouble] == []


def test_on_a_phone_a_key_is_asked_for_and_jobs_are_paged_filtered_and_compared(browser, site):
    key = site.key("default")["Authorization"].removeprefix("Bearer ")
    for name, rate, own, general in [(JOB_NAME, 1e-4, 1.5, 3.03), ("bold", 3e-4, 1.0, 3.3)]:
        job_id = site.start(name=name, sources=SOURCES, train={"learning_rate": rate})
        tell(site, job_id, evaluation(0, 2, 3), *steps(1, 2), evaluation(2, own, general))
    for _ in range(19):
        site.submit()
    with site.listening() as url, Visit(browser, url, **PHONE) as visit:
        page = visit.page
        for tried in ("wrong", key):
            page.get_by_label("API key").fill(tried)
            page.keyboard.press("Enter")
            if tried != key:
                expect(page.locator("#key-error")).to_contain_text("wrong")
        expect(page.locator("#rows tr")).to_have_count(20)
        page.get_by_label("Compare bold").check()
        visit.press("Older")
        expect(page.locator("#rows a")).to_have_text([JOB_NAME])
        page.get_by_label("Status").select_option("running")
        expect(page.locator("#rows a")).to_have_text(["bold", JOB_NAME])
        page.get_by_label(f"Compare {JOB_NAME}").check()
        assert not visit.overflows()

        visit.press("Compare")
        expect(page.locator("#ranking tbody tr")).to_contain_text(["Learned most −50.0%", "Forgot least +1.00%"])
        expect(page.locator("#differences tbody tr")).to_have_text(["train.learning_rate0.00030.0001"])
        scatter = [(x, y) for [x], [y] in visit.curves("trade-off")]
        assert scatter == [pytest.approx((0.1, 0.5)), pytest.approx((0.01, 0.25))]
        assert not visit.overflows()
        assert not any(key in address for address in visit.requested)
        assert [trouble for trouble in visit.troubles if "401" not in trouble] == []

        page.evaluate("document.head.append(Object.assign(document.createElement('script'), {text: 'self.ran = 1'}))")
        assert page.evaluate("self.ran") is None
