"""The screens with which teams share a cluster."""

import time

import pytest
from playwright.sync_api import expect

from mixtune.runs.events import StatusEvent
from mixtune_service.scheduler.cluster import Capacity
from mixtune_service.sweeps.stopping import EarlyStopper
from tests.service.site import step
from tests.service.sweeps.playing import evaluate, finish, started
from tests.service.sweeps.test_sweeps import BUDGET
from tests.service.test_estimates import answer, with_history
from tests.service.web.visit import JOB_NAME, Visit
from tests.support.programs import wait_until

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def site(make_site):
    site = make_site(prices="2,CPU=2", allowed_webhooks="https://hooks.example")
    site.ray.room, site.now = Capacity([{"CPU": 8}]), time.time()
    return site


def test_usage_the_queue_and_webhooks(browser, site):
    site.store.usage.set_limits("default", {"gpus": 4, "gpu_hours": 100, "disk_bytes": 10**12})
    running = site.start(name=JOB_NAME, compute={"workers": 4})
    site.write(running, StatusEvent(status="running", workers=4), step(1).model_copy(update={"eta_seconds": 1800}))
    site.submit()
    site.reconcile(20)
    with site.listening() as url, Visit(browser, url) as visit:
        page = visit.page
        expect(page.locator("#rows")).to_contain_text("Number 1 in the queue · should start in about 30 min")
        page.get_by_role("link", name="Usage").click()
        expect(page.locator("#teams")).to_contain_text("4 of 4")
        expect(page.locator("#jobs a")).to_have_text(JOB_NAME)
        page.get_by_label("Month").select_option(index=2)
        expect(page.locator("#jobs")).to_have_text("No job ran in this month.")
        page.set_viewport_size({"width": 375, "height": 700})
        assert (visit.overflows(), visit.troubles) == (False, [])

        page.get_by_role("link", name="Webhooks").click()
        page.get_by_label("Address").fill("https://other.example/ml")
        visit.press("Add webhook")
        expect(page.locator("#url-error")).to_contain_text("MIXTUNE_ALLOWED_WEBHOOKS")
        page.get_by_label("Address").fill("https://hooks.example/<b>")
        visit.press("Add webhook")
        expect(page.locator("#secret")).to_contain_text("whsec_")
        expect(page.locator("#webhooks")).to_contain_text("https://hooks.example/<b>")
        page.get_by_role("button", name="Remove").click()
        expect(page.locator("#webhooks")).to_be_hidden()


@pytest.mark.parametrize("name", ["webhooks", "evaluations", "new"])
def test_a_page_offers_no_control_before_its_script_can_answer(browser, site, name):
    with site.listening() as url, Visit(browser, url) as visit:
        page, held = visit.page, []
        page.route(f"**/static/{name}.js", lambda route: held.append(route))
        page.goto(f"{url}/{name}", wait_until="commit")
        expect(page.get_by_role("contentinfo")).to_be_visible()
        controls = page.locator("main :is(button, input, select, textarea):visible")
        assert controls.count() == 0
        wait_until(lambda: page.wait_for_timeout(10) or held, what="the script's request", pause=0)[0].continue_()
        expect(controls.first).to_be_visible()
        assert visit.troubles == []


def test_a_page_whose_script_fails_to_load_offers_no_control(browser, site):
    with site.listening() as url, Visit(browser, url) as visit:
        visit.page.route("**/static/webhooks.js", lambda route: route.abort())
        visit.go("/webhooks")
        assert visit.page.locator("main input").count() > 0
        assert visit.page.locator("main :is(button, input, select, textarea):visible").count() == 0


def test_a_check_shows_time_and_cost_and_a_sweep_starts_on_its_ranking(browser, site):
    with_history(site)
    with site.listening() as url, Visit(browser, url, "/new") as visit:
        page = visit.page
        page.locator("#yaml").fill("model: a/b\nsources: [{path: hf://datasets/a/b}]\nsweep: {seed: [1, 2]}")
        visit.press("Check the data")
        answer(site, "inspection")
        expect(page.locator("#findings")).to_contain_text("43 min to 1 h 24 min")
        expect(page.locator("#findings")).to_contain_text("1.43 to 2.80")
        visit.press("Start job")
        expect(page.locator("#verdict")).to_have_text("No run has finished yet.")
        assert visit.troubles == []


def test_compare_shows_a_sweep_as_the_service_ranks_it(browser, site):
    idle, forgetful, second, best = ids = started(site, 4, **BUDGET)
    for job_id, change in zip(ids, (-0.01, -0.3, -0.2, -0.2), strict=True):
        evaluate(site, job_id, 4, change)
    EarlyStopper(site.store).judge_all()
    site.end(idle, "STOPPED")
    finish(site, forgetful, -0.6, forgot=0.05)
    finish(site, second, -0.295, noise=1)
    finish(site, best, -0.3)
    with site.listening() as url, Visit(browser, url) as visit:
        visit.page.get_by_role("link", name="Its sweep").first.click()
        rows = visit.page.locator("#ranking tbody tr")
        expect(rows).to_contain_text(["4e-05Best", "3e-05Within the noise", "Over budget", "1e-05Stopped early"])
        expect(visit.page.locator("#verdict")).to_contain_text("Its lead is within the noise")
        assert visit.troubles == []
