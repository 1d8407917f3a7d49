"""From a file to a job by way of the check, with no YAML typed. The inspections are real, in this process."""

import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from mixtune.spec import parse_spec
from mixtune_service.inputs import located
from tests.data import made_documents as made
from tests.service.web.visit import Visit
from tests.support.programs import wait_until

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def site(make_site, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
    return make_site(allowed_paths=[tiny_model])


def check(visit, site):
    from mixtune_data.inspection import inspect_data

    visit.page.locator("#check").press("Enter")
    task = wait_until(lambda: site.store.tasks.lease("inspection", time.time()), 60, "an inspection")
    result, _ = inspect_data(located(parse_spec(task.arguments["spec"]), site.store), 2, lambda progress: None)
    site.store.tasks.save(replace(task, status="succeeded", result=result.model_dump(mode="json")))
    expect(visit.page.locator("#check")).to_have_text("Check again")


def test_a_spreadsheet_with_unusual_columns_and_broken_lines_becomes_a_job(browser, site, tiny_model):
    rows = [f"{n},Where is <u>pier {n}</u>?,{'' if n >= 300 else f'Behind gate {n}.'}" for n in range(329)]
    with site.listening() as url, Visit(browser, url) as visit:
        page = visit.page
        page.get_by_role("link", name="Start with a file").click()
        assert visit.yaml() == ""
        sheet = "\n".join(["Nr,Customer wrote,We said", *rows]).encode()
        page.locator("#files").set_input_files({"name": "faq.csv", "mimeType": "text/csv", "buffer": sheet})
        expect(page.locator("#sources")).to_contain_text("faq.csv")
        visit.press("Check the data")
        expect(page.locator("#model-error")).to_have_text("model is missing.")
        expect(page.locator("#model")).to_be_focused()
        page.keyboard.insert_text(str(tiny_model))

        check(visit, site)
        page.get_by_label("Question: column of faq").select_option("Customer wrote")
        page.get_by_label("Answer: column of faq", exact=True).select_option("We said")
        check(visit, site)
        page.reload()
        sample = page.locator(".sample").first
        expect(sample).to_contain_text("Where is <u>pier 0</u>?")
        expect(sample.locator("mark")).to_have_text("Behind gate 0.<|im_end|>")
        expect(page.get_by_label("Question: column of faq")).to_have_value("Customer wrote")
        remarks = page.locator(".remarks").inner_text()
        assert [line for line in range(302, 331) if str(line) not in remarks] == []
        assert str(site.store.places.root) not in page.locator("#findings").inner_text()

        expect(page.locator("#start")).to_have_text("Start job")
        assert site.job(visit.start()).spec["sources"][0]["columns"] == {
            "prompt": "Customer wrote",
            "answer": "We said",
        }
        assert (visit.troubles, visit.other_hosts()) == ([], set())


def test_pairs_and_rated_answers_are_shown_as_what_they_are_and_become_a_job(browser, site, tiny_model):
    pairs = ["Asked,Ours,Theirs,Desk", *(f"Where is {n}?,At <b>gate</b> {n}.,No idea.,north" for n in range(30))]
    rated = ["prompt,completion,Stars", *(f"Is {n} even?,Yes.,{2 if n % 2 else 4}" for n in range(30))]
    with site.listening() as url, Visit(browser, url, "/new") as visit:
        page, cards = visit.page, visit.page.locator(".finding")
        visit.drop("#drop", ("pairs.csv", "\n".join(pairs)), ("rated.csv", "\n".join(rated)))
        page.get_by_label("Model to start from").fill(str(tiny_model))
        check(visit, site)
        for role, column in [("Question", "Asked"), ("better answer", "Ours"), ("worse answer", "Theirs")]:
            page.get_by_label(f"{role}: column of pairs").select_option(column)
        cards.last.locator("details.columns").evaluate("details => details.open = true")
        page.get_by_label("label or rating: column of rated").select_option("Stars")
        page.get_by_label("Lowest good rating of rated").fill("3")
        check(visit, site)

        expect(cards.locator(".objective")).to_contain_text(["DPO", "KTO"])
        answers = ["ChosenAt <b>gate</b> 0.<|im_end|>", "RejectedNo idea.<|im_end|>"]
        expect(cards.first.locator(".answers").first.locator("> div")).to_contain_text(answers)
        expect(cards.first.locator(".unused")).to_have_text("Not trained: Desk (30 rows)")
        expect(cards.last.locator(".answers .hint")).to_have_text(["Good answer", "Bad answer"])
        columns = site.job(visit.start()).spec["sources"][0]["columns"]
        assert (columns, visit.troubles) == ({"prompt": "Asked", "chosen": "Ours", "rejected": "Theirs"}, [])


def test_a_folder_of_pdfs_becomes_a_job_on_questions_with_its_card_numbers_masked(browser, site, tiny_model, tmp_path):
    folder = tmp_path / "Handbücher"
    (folder / "2026").mkdir(parents=True)
    (folder / "2026" / f"{'Bootsverleih ' * 9}.pdf").write_bytes(made.manual_pdf(count=3))
    (folder / "pay.html").write_text("<p>Pay for &lt;b&gt;boats&lt;/b&gt; with the card 4111 1111 1111 1111.</p>")
    (folder / ".DS_Store").write_text("hidden")
    with site.listening() as url, Visit(browser, url, "/new") as visit:
        page = visit.page
        page.locator("#folder").set_input_files(folder)
        expect(page.locator("#sources")).to_contain_text("Handbücher.tar")
        page.get_by_label("Model to start from").fill(str(tiny_model))
        check(visit, site)
        expect(page.locator(".remarks")).to_contain_text("pay.html: The row holds a card number")
        texts = ["# Boats for hire", "Pay for <b>boats</b>"]
        expect(page.locator(".documents pre")).to_contain_text(texts)
        page.get_by_label("Keys and personal details, of Handbücher").select_option("Mask them")
        page.get_by_label("Train on, of Handbücher").select_option("base")
        check(visit, site)
        expect(page.locator(".finding")).to_contain_text("will write up to 30 rows from 2 passages")
        expect(page.locator(".finding > .sample").last).to_contain_text("with the card [CARD].")
        job = site.job(visit.start())
        assert job.spec["sources"][0]["synthesize"] == {"model": "base"}
        site.run(job.id).synthesized_rows(0, "Handbücher").write_bytes(b"{}\n")
        with page.expect_download() as download:
            visit.press("Written rows")
        assert (download.value.path().read_text(), visit.troubles) == ("{}\n", [])

        visit.go("/new")
        visit.drop("#drop", ("a.md", "# A"), ("rows.csv", "text\nx"), ("b.html", "<p>B</p>"))
        expect(page.locator("#sources li")).to_contain_text(["a and 1 more.tar", "rows.csv"])
