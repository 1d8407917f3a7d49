"""The page in Chromium, against the real API. The test plays the driver, so no Ray is needed."""

import pytest
from playwright.sync_api import expect

from mixtune.runs.events import EvalEvent, NoticeEvent, SourceEval, StatusEvent
from mixtune.runs.summary import Metric, SourceSummary, Summary
from mixtune.spec import parse_spec
from tests.service.site import spec, step
from tests.service.web.visit import JOB_NAME, SOURCE_NAME, Visit, model_archive
from tests.support.programs import free_port

pytestmark = pytest.mark.timeout(300)

PHONE = {"viewport": {"width": 360, "height": 740}, "color_scheme": "dark"}
SOURCES = [
    {"name": SOURCE_NAME, "path": "hf://datasets/a/b"},
    {"name": "web", "path": "hf://datasets/a/c", "replay": True},
]


def steps(*numbers, **changes):
    events = [step(number, loss=1 / number) for number in numbers]
    return [one.model_copy(update={"sources": {SOURCE_NAME: one.sources["client"]}, **changes}) for one in events]


def evaluation(at, own, general, **metrics):
    results = {SOURCE_NAME: SourceEval(loss=own, loss_tokens=9, metrics=metrics)}
    return EvalEvent(step=at, sources={**results, "web": SourceEval(loss=general, loss_tokens=9)})


def tell(site, job_id, *events):
    site.store.events.append(job_id, site.write(job_id, *events))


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


def test_a_double_click_resumes_once_and_the_peak_and_the_warnings_go_on(browser, site):
    job_id, warning = site.start(sources=SOURCES), NoticeEvent(message="Line 7 has no answer.")
    tell(site, job_id, warning, StatusEvent(status="running", step=0), *steps(1, 2, peak_memory_bytes=3 * 10**9))
    with site.listening() as url, Visit(browser, url, f"/jobs/{job_id}#notices") as visit:
        page = visit.page
        visit.press("Pause")
        expect(page.locator("#status")).to_have_text("Pausing…")
        site.write(job_id, StatusEvent(status="stopped"))
        site.end(job_id, "STOPPED")
        page.get_by_role("button", name="Resume").click()
        page.get_by_role("button", name="Pause").hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

        site.reconcile()
        tell(site, job_id, warning, StatusEvent(status="running", step=2), *steps(3, peak_memory_bytes=10**9))
        expect(page.locator("#figures")).to_contain_text("step 3")
        expect(page.locator("#status")).to_have_text("Running")
        expect(page.locator("#figures")).to_contain_text("3 GB at the peak")
        expect(page.locator("#notices-panel li")).to_have_count(1)


def test_a_rerun_has_its_own_name_and_differs_only_in_what_was_changed(browser, site):
    with site.listening() as url, Visit(browser, url, "/new") as visit:
        page = visit.page
        page.locator("#model-file").set_input_files(model_archive("my-model.tar"))
        expect(page.locator("#model-hint")).to_contain_text("my-model")
        model = page.get_by_label("Model to start from").input_value()
        first = site.start(name="faq", model=model, sources=SOURCES)
        chosen = {"train": {"max_length": 512, "batch_tokens": 4096}, "compute": {"device": "cpu", "precision": "fp32"}}
        chosen["train"]["learning_rate"] = 2e-4
        site.run(first).write_spec(parse_spec(spec(model=model, sources=SOURCES, **chosen)))
        tell(site, first, evaluation(0, 2, 3), *steps(1), evaluation(1, 1.5, 3))

        visit.go(f"/jobs/{first}#notices")
        expect(page.locator("#about")).to_contain_text("my-model")
        page.get_by_role("link", name="Run again with changes").click()
        expect(page.get_by_label("Job name")).to_have_value("faq (2)")
        page.get_by_label("Learning rate").fill("1e-3")
        second = visit.start()
        visit.go("/")
        expect(page.locator("#rows tr")).to_contain_text(["faq (2)my-model", "faqmy-model"])

        visit.go(f"/compare?jobs={first},{second}")
        differences = page.locator("#differences tr")
        expect(differences).to_have_text(["Settingfaqfaq (2)", "train.learning_rate0.00020.001"])
        site.reconcile()
        chosen["train"] |= {"learning_rate": 1e-3, "batch_tokens": 2048}
        site.run(second).write_spec(parse_spec(spec(model=model, sources=SOURCES, **chosen)))
        tell(site, second, evaluation(0, 2, 3), *steps(1), evaluation(1, 1, 3))
        page.reload()
        expect(page.locator("#ranking a")).to_have_text(["faq (2)", "faq"])
        rows = ["Settingfaq (2)faq", "train.learning_rate0.0010.0002", "train.batch_tokenschosen by the run20484096"]
        expect(differences).to_have_text(rows)
        assert visit.troubles == []


def test_named_metrics_are_shown_and_jobs_that_differ_in_beta_are_ranked_by_accuracy(browser, site):
    job_ids = []
    for beta, loss, accuracy in [(0.5, 0.3, 0.6), (0.1, 0.6, 0.75)]:
        job_ids.append(site.start(name="pairs", sources=[{**SOURCES[0], "beta": beta}, SOURCES[1]]))
        trained = steps(1, 2)
        for event in trained:
            event.sources[SOURCE_NAME].metrics = {"preference_accuracy": event.step / 4}
        before = evaluation(0, 0.69, 3, preference_accuracy=0.5, **{JOB_NAME: -2})
        after = evaluation(2, loss, 3, preference_accuracy=accuracy, **{JOB_NAME: 1.25})
        tell(site, job_ids[-1], before, *trained, after)
    with site.listening() as url, Visit(browser, url, f"/jobs/{job_ids[0]}") as visit:
        page, tiles = visit.page, visit.page.locator("#measures .tile")
        expect(tiles).to_contain_text(["Preference accuracy50.0% → 60.0%", f"{JOB_NAME}−2.000 → 1.250"])
        assert visit.curves("measure-preference_accuracy") == [[[1, 2], [0.25, 0.5]], [[0, 2], [0.5, 0.6]]]

        visit.go(f"/compare?jobs={','.join(job_ids)}")
        expect(page.locator("#ranking a")).to_have_text([f"pairs ({job_id[:10]})" for job_id in job_ids[::-1]])
        expect(page.locator("#measures tbody tr").first.locator("td")).to_have_text(["50.0% → 75.0%", "50.0% → 60.0%"])
        assert [values for _, values in visit.curves("measure-preference_accuracy")] == [[0.5, 0.75], [0.5, 0.6]]

        site.succeed(job_ids[0])
        delivered = {"preference_accuracy": Metric(before=0.5, after=0.55, rows=20, interval=(-0.1, 0.2))}
        source = SourceSummary(requested_share=1, realized_share=1, passes=1, skipped={}, metrics=delivered)
        site.run(job_ids[0]).write_summary(
            Summary(status="succeeded", stop_reason="steps", sources={SOURCE_NAME: source})
        )
        visit.go(f"/jobs/{job_ids[0]}#notices")
        expect(tiles).to_contain_text(["50.0% → 55.0%"])
        expect(tiles).to_contain_text(["−10.0% to 20.0%"])
        assert visit.troubles == []


def test_a_secret_is_set_and_removed_and_its_value_stays_nowhere_in_the_page(browser, site):
    key = site.key("ours")["Authorization"].removeprefix("Bearer ")
    with site.listening() as url, Visit(browser, url, "/secrets", **PHONE) as visit:
        page, row = visit.page, visit.page.get_by_role("row").filter(has_text="HF_TOKEN")
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        visit.press("Set HF_TOKEN")
        page.get_by_label("Value").fill(" hf_ours ")
        with page.expect_request(lambda request: request.method == "PUT") as sent:
            visit.press("Save")
        assert sent.value.post_data_json == {"value": "hf_ours"}
        expect(row.locator(".badge")).to_have_text("Set")
        expect(page.get_by_label("Value")).to_have_value("")
        assert "hf_ours" not in page.content() + page.evaluate("JSON.stringify([sessionStorage, localStorage])")
        assert not visit.overflows()
        visit.press("Remove HF_TOKEN")
        visit.press("Remove")
        expect(row.locator(".badge")).to_have_text("Not set")
