"""From a spreadsheet to a model, with nothing but the page: real Chromium, a real service, real Ray."""

import json
import tarfile

import pytest
from playwright.sync_api import expect

from tests.service.web.visit import JOB_NAME, SOURCE_NAME, Visit
from tests.support.programs import titled
from tests.support.runs import STEPS_TO_HOLD, held_in_training
from tests.support.service import ServiceProcess
from tests.trainers.trackers.readers import tensorboard_scalars

PATIENCE_MS = 600_000
STEPS = STEPS_TO_HOLD


def test_a_csv_is_inspected_trained_paused_resumed_and_downloaded(browser, ray_cluster, tiny_model, tmp_path):
    sheet = tmp_path / "sums.csv"
    sheet.write_text("\n".join(["Question,Answer", *(f"What is {n} + 3?,It is {n + 3}." for n in range(60))]))
    with (
        ServiceProcess(tmp_path / "home", ray_cluster, allowed_paths=tiny_model) as service,
        Visit(browser, service.url, "/new") as visit,
    ):
        page, status = visit.page, visit.page.locator("#status")
        page.set_default_timeout(PATIENCE_MS)
        train = f"{{steps: {STEPS}, batch_examples: 8, learning_rate: 3e-3}}"
        page.get_by_label("The same job as YAML").fill(f"train: {train}\ntrackers: tensorboard")
        expect(page.get_by_label("Learning rate")).to_have_value("0.003")
        page.locator("#files").set_input_files(sheet)
        page.get_by_label("Source name").fill(SOURCE_NAME)
        page.get_by_label("Model to start from").fill(str(tiny_model))
        page.get_by_label("Job name").fill(JOB_NAME)
        visit.press("Check the data")
        expect(page.locator(".sample mark").first).to_contain_text("It is 3.", timeout=PATIENCE_MS)
        expect(page.locator(".finding h3")).to_have_text(SOURCE_NAME)
        visit.press("Start job")

        page.wait_for_url("**/jobs/job-*")
        job_id = page.url.rpartition("/")[2]
        folder = service.run_folder(job_id)
        with held_in_training(
            folder, lambda: status.inner_text() != "Failed", lambda: titled("RayTrainWorker", ray_cluster.pid)[0]
        ):
            visit.wait_for_step(1)
            visit.press("Pause")
        expect(status).to_have_text("Paused", timeout=PATIENCE_MS)
        paused_at = service.client().job(job_id).step
        assert 0 < paused_at < STEPS
        visit.press("Resume")
        visit.wait_for_step(STEPS)
        expect(status).to_have_text("Succeeded", timeout=PATIENCE_MS)
        expect(page.locator("h1")).to_have_text(JOB_NAME)
        expect(page.locator("#loss .legend > *")).to_have_text([SOURCE_NAME, "restart"])
        (steps, losses), (restarts, _) = visit.curves("loss")
        assert (steps, restarts) == (list(range(1, STEPS + 1)), [paused_at])

        with page.expect_download() as download:
            visit.press("Download model")
        with tarfile.open(download.value.path()) as archive:
            assert json.load(archive.extractfile("adapter_config.json"))["peft_type"] == "LORA"
        page.get_by_role("tab", name="Report").click()
        expect(page.frame_locator("iframe").locator("h1")).to_have_text(JOB_NAME)
        assert (visit.troubles, visit.other_hosts()) == ([], set())

    tracked = tensorboard_scalars(folder.tensorboard)["train/loss"]
    assert [step for step, _ in tracked] == steps
    assert [loss for _, loss in tracked] == pytest.approx(losses, rel=1e-5)
