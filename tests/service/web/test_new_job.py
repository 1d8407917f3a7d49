"""The New job screen loses nothing that was typed, and starts the job that it shows."""

import random
import re

import pytest
from playwright.sync_api import expect

from mixtune.spec import parse_spec
from tests.service.web.visit import JOB_NAME, Visit

pytestmark = pytest.mark.timeout(300)

ROWS = "question,answer\nWhere?,Here.\n"
DATA = "#drop"


@pytest.fixture
def visit(browser, site):
    with site.listening() as url, Visit(browser, url, "/new") as opened:
        yield opened
        assert [trouble for trouble in opened.troubles if "status of 400" not in trouble] == []


def weights(visit):
    return {source["name"]: source.get("weight") for source in visit.spec()["sources"]}


def test_what_is_typed_in_the_form_or_the_yaml_outlives_mistakes_reloads_and_back(visit, site):
    page, yaml = visit.page, visit.page.locator("#yaml")
    yaml.fill("# for the help desk\nmodel: a/b\nname: 'unclosed\n")
    expect(page.locator("#yaml-error")).to_contain_text("not valid YAML")
    expect(page.get_by_label("Epochs")).to_be_disabled()
    visit.drop(DATA, ("faq.csv", ROWS))
    page.reload()
    assert visit.yaml() == "# for the help desk\nmodel: a/b\nname: 'unclosed\n"

    yaml.fill("# for the help desk\nmodel: a/b\nname: 'closed'\n")
    expect(page.locator("#sources")).to_contain_text("faq.csv")
    page.get_by_label("Epochs").press_sequentially("2.5x")
    page.get_by_label("Workers").fill("0")
    expect(page.locator("#epochs-error")).to_have_text(re.compile(r"^train\.epochs [^\n]*'2\.5x'\.$"))
    expect(page.locator("#workers-error")).to_contain_text("compute.workers")
    page.get_by_label("Forgetting budget").check()
    page.get_by_label("Largest rise").fill("150")
    expect(page.locator("#budget-error")).to_contain_text("below 100")
    visit.press("Start unchecked")
    expect(page.get_by_label("Largest rise")).to_be_focused()

    yaml.fill(visit.yaml().replace("150%", "0.02").replace("2.5x", "2.5").replace("workers: 0", "workers: 1"))
    expect(page.get_by_label("Largest rise")).to_have_value("2")
    expect(page.locator("[aria-invalid]")).to_have_count(0)
    text = visit.yaml()
    assert text.startswith("# for the help desk\n")
    page.get_by_role("link", name="Jobs").click()
    page.go_back()
    assert visit.yaml() == text
    expect(page.locator("#sources")).to_contain_text("faq.csv")
    assert site.job(visit.start()).spec["train"] == {"epochs": 2.5}

    page.go_back()
    assert visit.yaml() == text
    expect(page.locator("#start")).to_be_disabled()
    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="New job").first.click()
    assert visit.yaml() == ""


def test_each_way_to_keep_knowledge_keeps_its_own_figure_and_no_weight_is_hidden(visit):
    page, share = visit.page, visit.page.locator("#share")
    page.get_by_label("Fixed share").check()
    share.fill("60")
    visit.drop(DATA, ("faq.csv", ROWS))
    assert (weights(visit), share.input_value()) == ({"faq": None, "general": 0.6}, "60")

    page.get_by_label("Forgetting budget").check()
    page.get_by_label("Largest rise").fill("2.5")
    page.get_by_label("Fixed share").check()
    assert (weights(visit), "mix" in visit.spec()) == ({"faq": None, "general": 0.6}, False)
    page.locator("#corpus").fill("hf://datasets/our/web")
    page.get_by_label("No corpus").check()
    assert weights(visit) == {"faq": None}
    page.reload()
    page.get_by_label("Forgetting budget").check()
    assert (weights(visit), visit.spec()["mix"]) == ({"faq": None, "general": None}, {"forgetting_budget": 0.025})
    assert visit.spec()["sources"][1]["path"] == "hf://datasets/our/web"

    sources = (
        "[{name: a, path: x, weight: 6}, {name: b, path: y, weight: 2}, {name: c, path: z, weight: 2, replay: on}]"
    )
    page.locator("#yaml").fill(f"sources: {sources}")
    expect(share).to_have_value("20")
    page.get_by_label("Forgetting budget").check()
    assert weights(visit) == {"a": 6, "b": 2, "c": 2}
    expect(page.get_by_label("Its share at the start")).to_have_value("20")
    expect(page.locator("#sources li")).to_contain_text(["60% of the mix", "20% of the mix"])
    page.get_by_label("No corpus").check()
    page.get_by_label("Fixed share").check()
    assert weights(visit) == {"a": 0.6, "b": 0.2, "c": 0.2}
    share.fill("60")
    assert weights(visit) == {"a": 0.3, "b": 0.1, "c": 0.6}


def test_a_file_becomes_what_it_was_dropped_on_and_a_mended_one_replaces_the_broken(visit):
    page, sources = visit.page, visit.page.locator("#sources li")
    visit.drop(DATA, ("faq.csv", "broken"))
    page.get_by_label("Source name").fill("mine")
    visit.drop("#guard-title", ("web.txt", "General text."))
    visit.drop("#corpus", ("books.txt", "Other general text."))
    visit.drop("#yaml", ("job.yaml", "model: a/b"))
    expect(page.locator("#data-uploads")).to_contain_text("Drop a file on the part")
    expect(page.locator("#corpus-hint")).to_contain_text("books.txt")
    visit.drop(DATA, ("faq.csv", ROWS))
    assert [(one["name"], one.get("replay")) for one in visit.spec()["sources"]] == [("mine", None), ("general", True)]
    expect(sources).to_contain_text(["faq.csv (29 bytes)"])

    visit.press("Keep both")
    expect(sources).to_contain_text(["faq.csv (6 bytes)", "faq.csv (29 bytes)"])
    visit.drop(DATA, ("part.csv", ROWS), ("part.csv", ROWS))
    expect(sources).to_have_count(4)

    visit.press("Start over")
    with page.expect_navigation():
        visit.press("Discard it")
    assert visit.yaml() == ""


class Editor:
    """Makes random edits without waiting for the page, and remembers the last value that it gave each setting."""

    FIELDS = (
        ("job-name", "name", [JOB_NAME, "no: 1e-5 #é", "007"]),
        ("model", "model", ["a/b", "c/d"]),
        ("epochs", "epochs", [1, 2.5, "many"]),
        ("rate", "learning_rate", [0.001, 3e-05, "fast"]),
        ("workers", "workers", [1, 2, "all"]),
    )
    GUARDS = ("budget", "share", "none")

    def __init__(self, visit, seed):
        self.visit, self.page, self.random = visit, visit.page, random.Random(seed)
        self.typed, self.percent, self.guard, self.files, self.comments = {}, {}, "none", {}, []

    def type_in_form(self, field=None, value=None):
        field, _, values = next(one for one in self.random.sample(self.FIELDS, 5) if field in (None, one[0]))
        self.typed[field] = value or self.random.choice(values)
        self.page.locator(f"#{field}").fill(str(self.typed[field]))

    def type_in_yaml(self):
        field, key, values = self.random.choice(self.FIELDS[1:])
        value = self.random.choice(values)
        text, changes = re.subn(rf"(?m)^( *{key}:) .*", rf"\1 {value}", self.visit.yaml())
        self.typed |= {field: value} if changes else {}
        self.comments.append(f"# remark {len(self.comments)}.")
        lines = text.splitlines(keepends=True)
        lines.insert(self.random.randint(0, len(lines)), f"{self.comments[-1]}\n")
        self.page.locator("#yaml").fill("".join(lines))

    def break_and_mend_yaml(self):
        text = self.visit.yaml()
        self.page.locator("#yaml").fill(f'{text}seed: "7')
        self.random.choice([self.reload, self.add_file])()
        expect(self.page.locator("#epochs")).to_be_disabled()
        assert self.visit.yaml() == f'{text}seed: "7'
        self.page.locator("#yaml").fill(text)

    def choose_guard(self):
        self.guard = self.random.choice(self.GUARDS)
        self.page.locator(f"[name=guard][value={self.guard}]").check()
        if self.guard != "none" and self.random.random() < 0.7:
            self.percent[self.guard] = self.random.choice([2.5, 12, 60])
            self.page.locator(f"#{self.guard}").fill(str(self.percent[self.guard]))

    def add_file(self):
        name = self.random.choice(["faq", "chats", "notes"])
        self.files[name] = len(text := ROWS * self.random.randint(1, 9))
        self.visit.drop(DATA, (f"{name}.csv", text))

    def remove_file(self):
        if self.files:
            name = self.random.choice(sorted(self.files))
            self.visit.press(f"Remove {name}")
            del self.files[name]

    def reload(self):
        self.page.reload()

    def edit(self):
        forms = [self.type_in_form, self.type_in_form, self.choose_guard, self.choose_guard]
        others = [self.type_in_yaml, self.type_in_yaml, self.break_and_mend_yaml, self.add_file, self.remove_file]
        self.random.choice([*forms, *others, self.reload])()

    def finish(self):
        for field, _, values in self.FIELDS[1:]:
            if self.typed.get(field) not in values[:2]:
                self.type_in_form(field, values[0])
        self.type_in_form("job-name")
        if not self.files:
            self.add_file()


def test_after_random_edits_the_job_that_starts_is_the_one_on_the_screen(visit, site):
    page, editor = visit.page, Editor(visit, seed=15)
    for _ in range(6):
        for _ in range(10):
            editor.edit()
        editor.finish()
        text, on_screen = visit.yaml(), parse_spec(visit.spec())
        page.locator("#yaml").focus()
        form = page.evaluate("Object.fromEntries([...form.elements].map((field) => [field.id, field.value]))")
        guard = page.locator("[name=guard]:checked").input_value()
        job = parse_spec(site.job(visit.start()).spec)

        assert job == on_screen
        started = {"job-name": job.name, "model": job.model.path, "epochs": job.train.epochs}
        started |= {"rate": job.train.learning_rate, "workers": job.compute.workers}
        assert started == editor.typed == {field: type(value)(form[field]) for field, value in started.items()}
        own = {one.name: site.store.files.find(one.path).size for one in job.sources if not one.replay}
        assert own == editor.files
        assert all(comment in text for comment in editor.comments)
        corpus = [one for one in job.sources if one.replay]
        assert (guard, len(corpus)) == (editor.guard, editor.guard != "none")
        budget = editor.percent.get("budget", 1) / 100 if guard == "budget" else None
        assert job.mix.forgetting_budget == budget
        share = editor.percent.get("share") if guard == "share" else None
        assert [one.weight for one in job.sources if one.weight] == ([share / 100] if share else [])
        assert form["share"] == str(share or "")
        page.go_back()
