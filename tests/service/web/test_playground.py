"""The playground and "Train further" in Chromium, with real replicas of a tiny model that is told what to say."""

import json

import pytest
from playwright.sync_api import expect

from mixtune.spec import SourceSpec
from mixtune_data.rows.shapes import read_row
from tests.service.chat.site import ChatSite, saying
from tests.service.web.visit import JOB_NAME, Visit

pytestmark = pytest.mark.timeout(300)

HTML = '<img src=x onerror="alert(1)"><script>alert(2)</script>\n\ndata: <b>ü</b>'


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_model):
    site = ChatSite(tmp_path_factory.mktemp("playground"), tiny_model)
    yield site
    site.close()


@pytest.fixture(scope="module")
def jobs(site):
    return site.finished(name=JOB_NAME, settings={"sources[0].system": "Other."}), site.finished(name="faq")


def downloaded(visit, button):
    with visit.page.expect_download() as download:
        visit.press(button)
    rows = map(json.loads, download.value.path().read_text().splitlines())
    return [read_row(row, SourceSpec(path="a"), has_template=True, version=2) for row in rows]


def test_two_models_answer_side_by_side_as_text_and_a_correction_becomes_rows_to_train_on(browser, site, jobs):
    def reply(prompt):
        if "Go on" in prompt:
            return "and on " * 900
        return "I am the other." if "Other." in prompt else "You corrected me." if "Nine." in prompt else HTML

    with site.listening() as url, saying(reply), Visit(browser, url, f"/jobs/{jobs[1]}#playground") as visit:
        page, answers = visit.page, visit.page.locator("#turns .answer")

        def send(message):
            expect(page.locator("#send")).to_be_visible()
            page.get_by_label("Message").fill(message)
            page.get_by_label("Message").press("Enter")

        def correct(index, text):
            answers.nth(index).get_by_role("button", name="Correct").click()
            page.get_by_label("The right answer").fill(text)
            visit.press("Keep correction")

        site.ray.is_full = True
        send("<i>When</i> do you open?")
        expect(answers).to_contain_text(["none of the cluster's is free"] * 2)
        site.ray.is_full = False
        expect(answers.get_by_role("button", name="Correct")).to_have_count(2)
        assert answers.locator(".said").all_text_contents() == [HTML, HTML]
        expect(answers.locator(".titled span")).to_have_text(["This job: base", "This job: tuned"])
        expect(page.locator("#turns :is(img, script, b, i)")).to_have_count(0)

        correct(1, "Nine.")
        page.get_by_label("The model on the left").select_option(label=f"{JOB_NAME}: tuned")
        send("And on Sunday?")
        expect(answers.locator(".said")).to_contain_text(["<img", "Nine.", "I am the other.", "You corrected me."])
        correct(3, "Ten.")

        page.reload()
        expect(page.locator("#corrections-count")).to_have_text("2 corrections")
        rows, pairs = downloaded(visit, "Download as rows"), downloaded(visit, "Download as pairs")
        assert not any(row.unused for row in rows + pairs)
        assert [[one.content for one in row.shapes[0].messages if one.is_answer] for row in rows] == [
            ["Nine."],
            ["Ten."],
        ]
        assert [one.content for one in rows[1].shapes[0].messages][1:] == ["Nine.", "And on Sunday?", "Ten."]
        sides = [[side.messages[-1].content for side in pair.shapes[0].sides] for pair in pairs]
        assert sides == [["Nine.", HTML], ["Ten.", "You corrected me."]]

        send("Go on")
        expect(answers).to_contain_text(["and on"] * 2)
        visit.press("Stop")
        expect(answers).to_contain_text(["Stopped."] * 2)
        visit.press("New conversation")

        page.set_viewport_size({"width": 360, "height": 740})
        send("sky " * 3000)
        expect(answers).to_contain_text(["maximum context length"] * 2)
        assert not visit.overflows()
        assert [trouble for trouble in visit.troubles if "Failed to load resource" not in trouble] == []


def test_train_further_starts_from_the_jobs_model_and_watches_its_data(browser, site, jobs):
    with site.listening() as url, Visit(browser, url, f"/jobs/{jobs[1]}#spec") as visit:
        visit.page.get_by_role("link", name="Train further").click()
        expect(visit.page.locator("#sources")).to_contain_text("only evaluated")
        expect(visit.page.locator("#yaml-error")).to_be_empty()
        visit.drop("#drop", ("returns.jsonl", '{"question": "a", "answer": "b"}\n'))
        expect(visit.page.locator("#sources li")).to_have_count(2)
        spec = site.job(visit.start()).spec
    assert spec["model"]["path"] == f"job:{jobs[1]}"
    assert [(source["name"], source.get("weight")) for source in spec["sources"]] == [("client", 0), ("returns", None)]
