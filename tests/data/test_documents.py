"""PDF, Word, PowerPoint, HTML and EPUB files, alone, in folders and in archives."""

import io
import re
import tarfile
from types import SimpleNamespace

import pytest

from mixtune.errors import UserError
from mixtune.spec import SourceSpec, parse_spec
from mixtune_data.documents import extraction, extractors, isolation
from mixtune_data.documents.document import Original
from mixtune_data.documents.running_lines import joined
from mixtune_data.documents.saving import save_texts
from mixtune_data.files.listing import list_files
from mixtune_data.inspection import inspect_data
from mixtune_data.prepare import load_held_out
from tests.data import made_documents as made
from tests.data.jobs import Run, jsonl, questions, read


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path_factory.mktemp("cache")))


def folder_of(place, files):
    for name, content in files.items():
        (place / name).parent.mkdir(parents=True, exist_ok=True)
        (place / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return place


def extracted(content, suffix):
    return extractors.extract(Original(content, suffix, "utf-8-sig"))


def numbers(text):
    return [int(number) for number in re.findall(r"\bs(\d+)\b", text)]


@pytest.mark.parametrize(
    ("make", "suffix", "count"),
    [
        (made.manual_pdf, ".pdf", 200),
        *((getattr(made, kind), f".{kind}", 5) for kind in ("docx", "pptx", "html", "epub")),
    ],
)
def test_headings_lists_and_tables_survive_in_order_and_page_furniture_does_not(make, suffix, count):
    text = extracted(make(), suffix).text
    assert re.match(r"#+ Boats for hire\n", text)
    assert "\n- a life jacket\n- a dry bag\n" in text
    assert "|Tern|12kg|340|\n|Gull|15kg|410|" in text.replace(" ", "")
    assert numbers(text) == list(range(count))
    assert not re.search("Harbour|Confidential|sheet", text)


def test_a_title_that_later_pages_repeat_stays_once_and_lines_that_only_look_alike_stay():
    pages = ["# Safety\nWear gloves.\nTotal: 45", "Safety\nMind the step, and\nTotal: 17", "Safety\nclose the door.\n7"]
    pages += ["# Step 1\nMix.\n8", "# Step 2\nBake.\n9"]
    kept = "# Safety Wear gloves. Total: 45 Mind the step, and Total: 17 close the door. # Step 1 Mix. # Step 2 Bake."
    assert " ".join(joined(pages).split()) == kept


def test_a_value_that_a_few_pages_share_is_no_footer():
    ends = ("Price: 340 EUR", "Price: 340 EUR", "Price: 340 EUR", "It costs 40.", "It costs 41.")
    pages = [f"Boat {name}\nHas sails{name}\nAnd oars{name}\n{end}" for name, end in zip("ABCDE", ends, strict=True)]
    assert joined(pages) == "\n\n".join(pages)


@pytest.mark.parametrize(
    ("page", "text"),
    [
        (
            "<h2><button>Why?</button></h2><div aria-hidden=true>Because it is so.</div><button>OK</button>",
            "## Why? Because it is so.",
        ),
        ("<p>10<sup>6</sup></p>", "10<sup>6</sup>"),
        ("<table><tr><td rowspan=2>A<td>1<tr><td>2</table>", "| A | 1 | | --- | --- | | A | 2 |"),
        ("<meta charset=iso-8859-1><p>It’s 4 €</p>", "It’s 4 €"),
    ],
)
def test_a_page_keeps_folded_answers_powers_spanning_cells_and_its_signs(page, text):
    assert " ".join(extracted(page.encode("cp1252"), ".html").text.split()) == text


def test_a_page_keeps_its_declared_encoding_and_text_under_a_name_that_menus_have():
    page = '<meta charset="windows-1252"><form><div class="menu"><h2>Café</h2><p>Crêpes cost 4 €.</p></div></form>'
    assert extracted(page.encode("cp1252"), ".html").text == "## Café\n\nCrêpes cost 4 €."
    assert extracted("<p>Café</p>".encode("cp1252"), ".html").fault[0] == "invalid_encoding"


def test_a_scan_with_ocr_is_read_and_one_without_is_named_by_its_pages(tmp_path, tiny_model):
    folder = folder_of(tmp_path / "docs", {"mixed.pdf": made.scanned_pdf("text", "scan", "ocr")})
    assert numbers(read(folder, max_length=10_000).texts[0]) == [*range(30), *range(60, 90)]
    assert "no text that can be read: mixed.pdf (2)" in Run(tmp_path, tiny_model, {"path": str(folder)}).warnings


def test_files_that_give_no_text_are_named_and_too_many_stop_the_job(tmp_path, tiny_model):
    bad = {
        "scan.pdf": made.scanned_pdf("scan"),
        "scan2.pdf": made.scanned_pdf("scan", "scan"),
        "locked.pdf": made.manual_pdf(password="x"),
        "cut.pdf": made.manual_pdf()[:3000],
        "cut.docx": made.docx()[:20_000],
        "blank.html": "<script>start()</script>",
    }
    source = {"path": str(folder_of(tmp_path / "docs", bad | {"good.pdf": made.manual_pdf(count=3, password="")}))}
    with pytest.raises(UserError, match=r"6 of 7 rows are broken.*cut\.docx: The file is damaged"):
        Run(tmp_path, tiny_model, source)
    run = Run(tmp_path, tiny_model, source | {"max_broken": 1})
    assert run.plan.sources[0].skipped == {"scanned": 2, "locked": 1, "damaged": 2, "no_text": 1}
    assert [name for name in bad if name not in run.warnings] == []
    assert " line " not in run.warnings


def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(extractors, "MAX_PAGES", 2)
    assert "has 3 pages" in extracted(made.manual_pdf(), ".pdf").fault[1]
    assert "over 200 deep" in extracted(b"<div>" * 3000, ".html").fault[1]
    with (tmp_path / "huge.pdf").open("wb") as file:
        file.truncate(1 << 30)
    assert "over 256 MiB" in read(tmp_path / "huge.pdf").detail("too_large")


def test_a_page_that_is_taken_for_one_row_of_a_table_is_read_as_plain_text(monkeypatch):
    page = SimpleNamespace(page=0, needs_ocr=False, ocr_reason=None, markdown=f"|{'mixed up ' * 50}|x|")
    monkeypatch.setattr("pdf_inspector.extract_pages_markdown_bytes", lambda _: SimpleNamespace(pages=[page]))
    assert numbers(extracted(made.scanned_pdf("text"), ".pdf").text) == list(range(30))


def test_documents_are_not_left_out_for_names_that_a_datasets_other_files_have(tmp_path):
    names = ["Pump testing.pdf", "Safety training.pdf", "install/README.md", "license.pdf"]
    for folder, read_names in ((tmp_path / "a", names), (tmp_path / "b", names[:2])):
        folder_of(folder, dict.fromkeys([*read_names, "README.md"], "text"))
        assert sorted(file.name for file in list_files(str(folder), SourceSpec(path="x")).files) == read_names


def test_an_extractor_that_dies_costs_only_its_file():
    assert isolation.extract_apart(Original(None, ".pdf", "")) == isolation.GAVE_UP
    assert isolation.extract_apart(Original(made.epub(), ".epub", "")).text
    isolation.release()


def test_documents_are_extracted_once_and_held_out_whole(tmp_path, tiny_model, monkeypatch):
    files = {f"{n}.pdf": made.manual_pdf(100 * n, 40, columns=1) for n in range(10)}
    source = {"path": str(folder_of(tmp_path / "docs", files)), "holdout": 2}
    run = Run(tmp_path, tiny_model, source, train={"max_length": 128})
    held_out = [example.origin for example in load_held_out(run.folder)["docs"]]
    assert "`synthesize: true`" in run.warnings
    assert len(held_out) > len(set(held_out)) == 2
    assert len({example.origin for example in run.examples()} - set(held_out)) == 8

    monkeypatch.setattr(extraction, "extract_apart", None)
    moved = {**source, "path": str((tmp_path / "docs").rename(tmp_path / "moved"))}
    assert (
        Run(tmp_path, tiny_model, moved, train={"max_length": 128}).plan.sources[0].train == run.plan.sources[0].train
    )


def tarred(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


@pytest.mark.parametrize(("name", "pack"), [("all.zip", made.zipped), ("all.tar.gz", tarred), ("all.tgz", tarred)])
def test_an_archive_reads_as_its_folder_and_a_cut_one_is_refused(tmp_path, name, pack):
    files = {"all/a.epub": made.epub(), "all/notes/b.md": b"# Tides", "all/c.jsonl": jsonl(questions(3)).encode()}
    (tmp_path / name).write_bytes(content := pack(files | {"__MACOSX/all/._a.epub": b"x", "all/logo.png": b"x"}))
    assert read(tmp_path / name).texts == read(folder_of(tmp_path, files) / "all").texts
    (tmp_path / name).write_bytes(content[:-40])
    with pytest.raises(UserError, match=rf"{name} (cannot be unpacked|is damaged)"):
        read(tmp_path / name)


def test_an_archive_that_expands_too_far_is_refused(tmp_path):
    (tmp_path / "big.zip").write_bytes(made.zipped({"zeros.txt": bytes(70 << 20)}))
    with pytest.raises(UserError, match=r"big\.zip expands to more than"):
        read(tmp_path / "big.zip")


def test_a_run_goes_on_with_its_archive_unpacked(tmp_path, tiny_model):
    files = {"a.html": made.html(), "b.txt": made.sentences(9, 9)}
    (tmp_path / "all.zip").write_bytes(made.zipped(files))
    run = Run(tmp_path, tiny_model, {"name": "all", "path": str(tmp_path / "all.zip"), "stream": True})
    before = [example.input_ids.tolist() for example in run.examples()]
    (tmp_path / "all.zip").unlink()
    run.prepare_again({"sources[0].path": str(folder_of(tmp_path / "all", files))})
    assert [example.input_ids.tolist() for example in run.examples()] == before


def test_a_run_from_before_documents_were_read_goes_on_without_those_in_its_folder(tmp_path, tiny_model, monkeypatch):
    folder = folder_of(tmp_path / "rows", {"a.jsonl": jsonl(questions(20))})
    monkeypatch.setattr("mixtune_data.files.listing.READER_VERSION", 2)
    run = Run(tmp_path, tiny_model, {"path": str(folder)})
    monkeypatch.undo()
    folder_of(folder, {"paper.html": made.html()})
    run.prepare_again({})
    assert run.plan.sources[0].file_names == ["a.jsonl"]


def test_the_text_is_shown_and_can_be_saved(tmp_path, tiny_model):
    folder = folder_of(tmp_path / "docs", {"boats/hire.pdf": made.manual_pdf(count=3)})
    spec = parse_spec({"model": str(tiny_model), "sources": [{"path": str(folder)}]})
    (document,) = inspect_data(spec, 1, lambda progress: None)[0].sources[0].documents
    assert (document.file, document.pages, numbers(document.text)) == ("boats/hire.pdf", 2, [0, 1, 2])
    save_texts(spec, tmp_path / "text")
    assert (tmp_path / "text/docs/boats/hire.pdf.md").read_text() == document.text + "\n"
    with pytest.raises(UserError, match="not empty"):
        save_texts(spec, tmp_path / "text")


def test_ray_data_gives_each_document_its_own_text(tmp_path, ray_driver, monkeypatch):
    folder = folder_of(tmp_path, {f"{n}.pdf": made.manual_pdf(7000 + n, 1) for n in range(12)})
    files = list_files(str(folder), SourceSpec(path=str(folder))).files
    monkeypatch.setattr(extraction, "_SMALL_BYTES", 0)
    assert extraction._on_cluster() is None
    monkeypatch.setattr("ray.nodes", lambda: [{"Alive": alive, "Resources": {"CPU": 1.0}} for alive in (1, 1, 0)])
    assert extraction._on_cluster().keywords == {"tasks": 2}
    monkeypatch.setattr(extraction, "extract_apart", None)
    extraction.extract_all(files, "utf-8-sig", on_ray=True)
    assert [numbers(extraction.document_of(file, "utf-8-sig").text) for file in files] == [
        [7000 + n] for n in range(12)
    ]
