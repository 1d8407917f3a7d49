"""Files as people save them give the clean file's ids, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import pickle

import openpyxl
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune_data.files.listing import list_files
from mixtune_data.rows.reading import parse_row, read_records, read_slices
from tests.data.expanding import EXPANDING
from tests.data.jobs import encode, jsonl, read, write_rows

ROWS = [
    {"question": "Café, or tea?", "answer": 'She said "tea"; twice.'},
    {"question": "Two\nlines [with} brackets", "answer": "007"},
    {"question": "Last\\", "answer": "1.10"},
]
TABLE = [["question", "answer"], *(list(row.values()) for row in ROWS)]

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 52\n"


def as_csv(table, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(table)
    return text.getvalue()


def save(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def save_workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, table in sheets.items():
        sheet = book.create_sheet(name)
        for row in table:
            sheet.append(row)
    book.save(folder / "rows.xlsx")
    return folder / "rows.xlsx"


SAME_ROWS = {
    "bom.jsonl": "\ufeff" + jsonl(ROWS),
    "crlf.jsonl": jsonl(ROWS).replace("\n", "\r\n"),
    "cr.jsonl": jsonl(ROWS).replace("\n", "\r"),
    "blank-lines.jsonl": "\n \n" + jsonl(ROWS).replace("\n", "\n\n"),
    "no-last-break.jsonl": jsonl(ROWS).rstrip(),
    "joined-with-boms.jsonl": "".join("\ufeff" + jsonl([row]) for row in ROWS),
    "commas.jsonl": jsonl(ROWS).replace("\n", ",\n"),
    "array.json": json.dumps(ROWS),
    "indented-array.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "array-by-the-wrong-name.jsonl": json.dumps(ROWS, indent=1),
    "lines-by-the-wrong-name.json": jsonl(ROWS),
    "indented-objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "authors": [{"name": "x"}] * 9, "examples": ROWS}),
    "wrapped-twice.json": json.dumps({"ok": True, "result": {"count": 3, "items": ROWS}}, indent=2),
    "wrapped-with-a-row-a-line.json": '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
    "viewer.json": json.dumps({"rows": [{"row_idx": i, "row": r, "truncated_cells": []} for i, r in enumerate(ROWS)]}),
    "keyed.json": json.dumps({f"ticket-{i}": row for i, row in enumerate(ROWS)}, indent=1),
    "by-split.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "pandas.json": json.dumps({name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}),
    "pandas-split.json": json.dumps({"columns": TABLE[0], "index": [0, 1, 2], "data": TABLE[1:]}),
    "keys.jsonl": jsonl({"Question ": row["question"], "ANSWER": row["answer"], "id": 1} for row in ROWS),
    "no-suffix": jsonl(ROWS),
    "rows.JSONL.gz": gzip.compress(jsonl(ROWS[:1]).encode()) + gzip.compress(jsonl(ROWS[1:]).encode()),
    "rows.jsonl.zst": zstandard.compress(jsonl(ROWS[:1]).encode()) + zstandard.compress(jsonl(ROWS[1:]).encode()),
    "plain.csv": as_csv(TABLE),
    "excel.csv": "\ufeff" + as_csv(TABLE).replace("\n", "\r\n"),
    "mac.csv": as_csv(TABLE).replace("\n", "\r"),
    "semicolons.csv": as_csv(TABLE, delimiter=";"),
    "sep-line.csv": "sep=;\n" + as_csv(TABLE, delimiter=";"),
    "tabs.tsv": as_csv(TABLE, delimiter="\t"),
    "title.csv": as_csv([["Our questions", ""], [], *TABLE]),
    "title-with-commas.csv": "Questions, 2026, final\n" + as_csv(TABLE, delimiter=";"),
    "header-spelling.csv": as_csv([["Question ", " Answer"], *TABLE[1:]]),
    "empty-rows.csv": as_csv([TABLE[0], ["", ""], *TABLE[1:], [], ["", " "]]),
    "index-and-padding.csv": as_csv([["", *TABLE[0], ""], *([i, *row, ""] for i, row in enumerate(TABLE[1:]))]),
    "spaced.csv": as_csv(TABLE, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "rows.csv.gz": gzip.compress(as_csv(TABLE).encode()),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_the_same_rows_give_the_same_ids_however_they_are_saved(tmp_path, name):
    result = read(save(tmp_path, name, SAME_ROWS[name]))
    assert (result.ids, result.skipped) == (encode(ROWS).ids, {})


def test_binary_formats_give_the_same_ids(tmp_path):
    table = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet", row_group_size=2)
    pyarrow.feather.write_feather(table, tmp_path / "rows.arrow")
    book = save_workbook(tmp_path, first=[[], [None, "A title"], *([None, *row] for row in TABLE)])
    for path in (tmp_path / "rows.parquet", tmp_path / "rows.arrow", book):
        assert read(path).ids == encode(ROWS).ids
    assert read(book).lines == [4, 5, 6]


def test_a_saved_dataset_is_read_by_its_split_and_without_its_caches(tmp_path):
    from datasets import Dataset, DatasetDict

    call = {"role": "assistant", "content": "ok", "weight": 0}
    chats = [{"messages": [{"role": "user", "content": "Hi"}, call, {"role": "assistant", "content": "Hello"}]}]
    DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(chats)).save_to_disk(
        tmp_path, num_shards={"train": 2}
    )
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(ROWS), tmp_path / "train/cache-1a2b.arrow")
    assert read(tmp_path).ids == read(tmp_path / "train").ids == encode(ROWS).ids
    assert read(tmp_path, split="test").trained == [["Hello<|im_end|>"]]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["bom.jsonl", "array.json", "plain.csv"])
def test_another_encoding_is_read_when_named_and_never_garbled(tmp_path, name, encoding):
    path = save(tmp_path, name, SAME_ROWS[name].lstrip("\ufeff").replace("\\u00e9", "é").encode(encoding))
    assert read(path, encoding=encoding).ids == encode(ROWS).ids
    with pytest.raises(UserError, match=rf"{name}.*set the source's encoding"):
        read(path).tally.check_broken(0.1, [name])


def test_a_text_file_is_one_document(tmp_path):
    save(tmp_path, "a.txt", "\ufeffOne.\r\n\r\nTwo.\r\n")
    save(tmp_path, "b.md", "# Three")
    assert read(tmp_path, eos=False).texts == ["One.\n\nTwo.\n", "# Three"]


@pytest.mark.parametrize("block", [5, 1000])
def test_an_end_of_text_mark_parts_documents(tmp_path, monkeypatch, block):
    monkeypatch.setattr("mixtune_data.rows.documents._BLOCK_BYTES", block)
    path = save(
        tmp_path, "tales.txt", "One.\n<|endoftext|> \nTwo\nlines.<|endoftext|>On `<|endoftext|>`.<|endoftext|>\n"
    )
    assert parsed(path) == [{"text": "One."}, {"text": "Two\nlines."}, {"text": "On `<|endoftext|>`."}]
    assert read(path).lines == [1, 3, 4]


CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


@pytest.mark.parametrize(
    "row", [CHAT, {"body": CHAT}, {"request": CHAT, "response": {"status": 200}}, {"instruction": "Add", "cases": ROWS}]
)
def test_a_file_with_one_conversation_is_one_row(tmp_path, row):
    assert parsed(save(tmp_path, "chat.json", json.dumps(row, indent=2))) == [row]


def test_a_system_prompt_around_the_rows_is_given_to_each(tmp_path):
    path = save(tmp_path, "rows.json", json.dumps({"system": "Be brief.", "description": "Ours", "rows": ROWS}))
    assert parsed(path) == [{"system": "Be brief."} | row for row in ROWS]


def test_classes_are_read_as_their_names(tmp_path):
    from datasets import ClassLabel, Dataset, Features, List, Value

    mood = ClassLabel(names=["calm", "cross"])
    features = Features(question=Value("string"), answer=mood, more={"earlier": List(mood)})
    columns = {"question": ["a", "b"], "answer": [1, -1], "more": [{"earlier": [0, 1]}, {"earlier": []}]}
    dataset = Dataset.from_dict(columns, features)
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    assert (
        parsed(tmp_path / "rows.parquet")
        == parsed(tmp_path / "saved")
        == [
            {"question": "a", "answer": "cross", "more": {"earlier": ["calm", "cross"]}},
            {"question": "b", "answer": None, "more": {"earlier": []}},
        ]
    )


def test_values_are_never_retyped(tmp_path):
    written = ['"four"', "4", "0", "false", '{"k": 1}', "1.10", "1e3", '[1.50, null, "é"]', "12345678901234567890123"]
    path = save(tmp_path, "rows.jsonl", "".join(f'{{"question": "q", "answer": {value}}}\n' for value in written))
    assert read(path).trained == [[value.strip('"') + "<|im_end|>"] for value in written]


@pytest.mark.parametrize("stray_cell", [None, "ZZ900000"])
def test_a_workbooks_cells_read_as_they_are_shown(tmp_path, stray_cell):
    values = [4, 0, 0.1 + 0.2, True, datetime.date(2026, 1, 2), "007"]
    book = save_workbook(tmp_path, notes=[["nothing here"]], Rows=[TABLE[0], *(["q", value] for value in values)])
    if stray_cell:
        loaded = openpyxl.load_workbook(book)
        loaded["Rows"][stray_cell] = "a note"
        loaded.save(book)
    shown = ["4", "0", "0.3", "TRUE", "2026-01-02", "007"]
    assert read(book).trained == [[f"{text}<|im_end|>"] for text in shown]


def test_a_sheet_with_many_rows_is_never_passed_over(tmp_path):
    book = save_workbook(tmp_path, first=[["Frage", "Antwort"]] + [["Wo?", "Hier"]] * 9, Rows=TABLE)
    assert read(book, sheet="rows").ids == encode(ROWS).ids
    with pytest.raises(UserError, match=r"sheet setting picks another: 'Rows'"):
        read(book)


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.json"])
def test_a_3_mb_row_between_short_ones_keeps_the_count_exact(tmp_path, name):
    rows = [{"text": "a\nb"}, {"text": ('long, "line"' + " word" * 20 + "\n") * 27_000}, {"text": "c"}]
    content = {
        "rows.csv": as_csv([["text"], *([row["text"]] for row in rows)]),
        "rows.jsonl": jsonl(rows),
        "rows.json": json.dumps(rows),
    }
    assert parsed(save(tmp_path, name, content[name])) == rows


def records_of(path):
    """Checks that every way into the file gives the same."""
    source = SourceSpec(name="s", path=str(path))
    (file,) = list_files(source.path, source).files
    records = list(read_records(file, source))
    for index, record in enumerate(records):
        assert plainly(read_records(file, source, record.end)) == plainly(records[index + 1 :])
    slices = [pickle.loads(pickle.dumps(rows)) for rows in read_slices(file, source)]
    assert plainly(record for rows in slices for record in rows()) == plainly(records)
    return records


def plainly(records):
    return [(record.line, getattr(record.content, "reason", record.content)) for record in records]


def parsed(path):
    return [parse_row(record.content, SourceSpec(name="s", path=".")) for record in records_of(path)]


cells = st.text(st.sampled_from('ab ,;"\\\n\t[]{}é😀'), min_size=1, max_size=12).filter(str.strip)


@settings(max_examples=60)
@given(
    rows=st.lists(st.fixed_dictionaries({"question": cells, "answer": cells}), min_size=1, max_size=5),
    form=st.sampled_from(["jsonl", "json", "indented.json", "csv", "tsv", "json.gz", "parquet"]),
    block=st.integers(40, 90),
)
def test_any_rows_come_back_unchanged_and_from_any_mark(tmp_path_factory, rows, form, block):
    path = tmp_path_factory.mktemp("rows") / f"rows.{form}"
    table = [["question", "answer"], *([row["question"], row["answer"]] for row in rows)]
    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet, row_group_size=2)
    content = {
        "jsonl": jsonl(rows),
        "json": json.dumps(rows),
        "indented.json": json.dumps(rows, indent=1, ensure_ascii=False),
        "csv": as_csv(table),
        "tsv": as_csv(table, delimiter="\t"),
        "json.gz": gzip.compress(json.dumps(rows).encode()),
        "parquet": parquet.getvalue(),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mixtune_data.rows.json_files._BLOCK_BYTES", block)
        for module in ("json_files", "csv_files", "arrow_files"):
            patch.setattr(f"mixtune_data.rows.{module}.SLICE_BYTES", block - 36)
        assert parsed(save(path.parent, path.name, content[form])) == rows


BROKEN_LINES = {
    "invalid_json": b'{"question": "q", "answer": "cut',
    "not_an_object": b"42",
    "invalid_encoding": b'{"question": "caf\xe9", "answer": "a"}',
    "invalid_text": b'{"question": "half \\ud83d", "answer": "a"}',
    "too_deep": b'{"question": "q", "answer": ' + b"[" * 50_000 + b"]" * 50_000 + b"}",
    "repeated_key": b'{"question": "q", "answer": "a", "answer": "b"}',
    "empty_answer": b'{"question": "q", "answer": NaN}',
    "empty_prompt": b'{"question": " ", "answer": "a"}',
    "unknown_columns": b"{}",
    "invalid_messages": b'{"messages": 7}',
}


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("reason", BROKEN_LINES)
def test_one_broken_row_is_skipped_with_its_line_and_the_rest_train(tmp_path, reason, at):
    lines = jsonl(ROWS).encode().splitlines()
    lines.insert(at, BROKEN_LINES[reason])
    result = read(save(tmp_path, "rows.jsonl", b"\n".join(lines)))
    assert (result.ids, result.skipped) == (encode(ROWS).ids, {reason: [at + 1]})


def test_one_broken_element_of_an_array_is_skipped(tmp_path):
    elements = [json.dumps(ROWS[0]), '{"question": "q" "answer": "a"}', "null", *map(json.dumps, ROWS[1:])]
    result = read(path := save(tmp_path, "rows.json", "[\n" + ",\n".join(elements) + ",\n]"))
    assert len(records_of(path)) == 5
    assert (result.ids, result.skipped) == (encode(ROWS).ids, {"invalid_json": [3], "not_an_object": [4]})


def test_a_stray_quote_or_separator_costs_a_csv_one_row(tmp_path):
    text = 'question,answer\n"never closed,a\nq1,a1\nq2,a2,shifted\nquestion,answer\n"q3",a3\n'
    result = read(path := save(tmp_path, "rows.csv", text))
    assert len(records_of(path)) == 5
    assert (result.lines, result.skipped) == (
        [3, 6],
        {"invalid_csv": [2], "too_many_cells": [4], "repeated_header": [5]},
    )


def test_a_folder_gives_every_row_and_names_a_file_that_is_cut_short(tmp_path):
    rows = [{"text": f"row {number}"} for number in range(300)]
    write_rows(tmp_path / "part-2.jsonl", rows[:100])
    save(tmp_path, "part-10.jsonl.gz", gzip.compress(jsonl(rows[100:200]).encode()))
    save(tmp_path, "sub/part-1.jsonl.zst", zstandard.compress(jsonl(rows[200:]).encode()))
    for clutter in ("README.md", ".DS_Store", ".ipynb_checkpoints/x.jsonl", "~$open.xlsx"):
        save(tmp_path, clutter, "clutter")
    assert read(tmp_path).ids == encode(rows).ids
    assert read(tmp_path / "part-*").ids == encode(rows[:200]).ids

    for name in ("sub/part-1.jsonl.zst", "part-10.jsonl.gz"):
        save(tmp_path, name, (tmp_path / name).read_bytes()[:-5])
        with pytest.raises(UserError, match=f"{name} is damaged, cut short"):
            read(tmp_path)


def test_files_of_a_folder_that_are_not_read_are_named(tmp_path):
    for name in ("train.jsonl", "test.jsonl", "photo.png"):
        write_rows(tmp_path / name, ROWS)
    listing = list_files(str(tmp_path), SourceSpec(name="s", path="."))
    assert [file.name for file in listing.files] == ["train.jsonl"]
    assert "photo.png" in listing.warnings[0]
    assert "test.jsonl" in listing.warnings[1]
    assert read(tmp_path / "**").tally.rows_kept == 6


@pytest.mark.parametrize(
    ("names", "trained", "validation"),
    [
        ("sft_train.jsonl sft_dev.jsonl run_7.json", "sft_train.jsonl", "sft_dev.jsonl"),
        ("train.json valid.json stats.json more.json", "more.json train.json", "valid.json"),
        ("rows.csv metadata.json DATASHEET.md requirements.txt", "rows.csv", ""),
        ("datasheet.md prices.md", "datasheet.md prices.md", ""),
        ("blood-test.csv faq.jsonl staff-training.csv", "blood-test.csv faq.jsonl staff-training.csv", ""),
    ],
)
def test_files_beside_the_data_are_not_trained_and_leave_the_splits_on(tmp_path, names, trained, validation):
    for name in names.split():
        save(tmp_path, name, "content")
    listing = list_files(str(tmp_path), SourceSpec(name="s", path="."))
    assert [file.name for file in listing.files] == trained.split()
    assert [file.name for file in listing.validation] == validation.split()


def test_documents_are_all_read_though_one_has_training_in_its_name(tmp_path):
    for name in ("staff-training.md", "timetable.md"):
        save(tmp_path, name, f"In {name}, with a stray \0")
    save(tmp_path, "lost.jsonl", "")
    assert read(tmp_path).tally.rows_kept == 2
    assert list_files(str(tmp_path), SourceSpec(name="s", path=".")).warnings == ["Empty: lost.jsonl."]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("rows.json", json.dumps(ROWS)[:-30], "rows.json ends before its JSON does"),
        ("rows.json", json.dumps(ROWS)[:-1], "rows.json ends before its JSON does"),
        ("rows.parquet", "PAR1", "rows.parquet is damaged"),
        ("rows.arrow", "nonsense", "rows.arrow is damaged"),
        ("rows.xlsx", "a,b", "rows.xlsx is damaged"),
        ("rows.jsonl.gz", jsonl(ROWS), "rows.jsonl.gz is damaged, cut short or not gzip"),
        ("rows.pages", "", "rows.pages is in no format"),
        ("rows.json", json.dumps({"a": ROWS, "b": ROWS}), "several lists of rows: 'a', 'b'"),
        *((f"rows.{suffix}", POINTER, "is a Git LFS pointer") for suffix in ("txt", "csv", "parquet", "jsonl.gz")),
        ("rows.jsonl", "<!DOCTYPE html><html>", "is a web page"),
        ("rows.csv", "Frage;Antwort\nWo?;Hier\n", "`columns: {prompt: Frage, answer: Antwort}`"),
        ("rows.csv", "question,answer,answer\nq,a,b\n", "two columns named 'answer'"),
        ("rows.csv", "Where?,Here\nWhich kind?,text\nWho?,Me\n", "no header row"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path, name, content))


def test_a_row_over_the_size_limit_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr("mixtune_data.rows.json_files.MAX_ROW_BYTES", 1000)
    result = read(save(tmp_path, "rows.jsonl", jsonl([ROWS[0], {"text": "x" * 900_000}, *ROWS[1:]])))
    assert (result.ids, result.skipped) == (encode(ROWS).ids, {"too_large": [2]})


@pytest.mark.parametrize("make", EXPANDING, ids=lambda make: make.__name__)
def test_input_that_expands_too_far_is_refused_before_its_first_row(tmp_path, make):
    source = SourceSpec(name="s", path=str(make(tmp_path, text_bytes=70 << 20)))
    (file,) = list_files(source.path, source).files
    with pytest.raises(UserError, match="expands to"):
        next(read_records(file, source))
