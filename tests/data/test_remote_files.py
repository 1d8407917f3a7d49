import time

import datasets
import pyarrow.parquet
import pytest
import zstandard
from huggingface_hub import constants

from mixtune.errors import RunError, UserError
from mixtune.runs.confinement import Confinement
from mixtune.runs.storage import Location
from mixtune.spec import SourceSpec
from mixtune_data.files.listing import list_eval_files
from tests.data.file_server import COMMIT, DATASET, FileServer
from tests.data.jobs import Run, documents, jsonl, questions, read, write_rows


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    with FileServer(tmp_path / "site") as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        yield server


def put(server, name, *texts):
    content = jsonl({"text": text} for text in texts).encode()
    (server.folder / name).parent.mkdir(parents=True, exist_ok=True)
    (server.folder / name).write_bytes(zstandard.compress(content) if name.endswith(".zst") else content)


def texts(path, **settings):
    return read(path, eos=False, **settings).texts


@pytest.fixture
def pile(server):
    for name in ("train/00", "train/01", "val", "test"):
        put(server, f"{name}.jsonl.zst", f"in {name}")
    (server.folder / "README.md").write_text("The Pile")
    return server


def test_the_piles_train_split_takes_in_neither_val_nor_test(pile):
    assert texts(DATASET) == ["in train/00", "in train/01"]
    assert texts(DATASET, split="validation") == texts(DATASET, split="val") == ["in val"]
    assert texts(f"{DATASET}/test.jsonl.zst") == ["in test"]
    assert texts(f"{DATASET}@main/train/*1.jsonl.zst") == ["in train/01"]


def test_a_hub_dataset_is_pinned_to_its_commit_and_can_be_its_own_eval_path(pile, tmp_path, tiny_model):
    run = Run(tmp_path, tiny_model, {"name": "pile", "path": DATASET, "stream": True, "eval_path": DATASET})
    assert run.plan.spec.sources[0].revision == COMMIT
    assert [file.name for file in run.plan.sources[0].eval_files] == ["val.jsonl.zst"]
    run.prepare_again({"train.epochs": 2})
    assert len(run.examples()) == 4


def test_subsets_and_splits_come_from_the_dataset_card(server):
    for name in ("en/a", "en/b", "de/a"):
        put(server, f"{name}.jsonl", f"in {name}")
    english = [{"split": "train", "path": "en/a*"}, {"split": "extra", "path": ["en/b*"]}]
    server.card = {
        "configs": [{"config_name": "en", "data_files": english}, {"config_name": "de", "data_files": "de/*"}]
    }
    assert texts(DATASET, subset="de") == ["in de/a"]
    assert texts(DATASET, subset="en", split="extra") == ["in en/b"]
    with pytest.raises(UserError, match=r"several subsets.*en, de"):
        read(DATASET)


def declare(server, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    server.card = {"configs": [{"config_name": "default", "data_files": files}]}


def test_a_split_is_taken_by_its_own_name_before_any_other(server):
    for name in ("validation", "dev", "test"):
        put(server, f"{name}.jsonl", f"in {name}")
    declare(server, validation="validation.jsonl", dev="dev.jsonl", test="test.jsonl")
    assert [texts(DATASET, split=split) for split in ("validation", "dev", "val")] == [
        ["in validation"],
        ["in dev"],
        ["in validation"],
    ]


def test_a_broken_validation_split_is_not_replaced_by_another(server):
    put(server, "test.jsonl", "in test")
    (server.folder / "val.jsonl.zst").touch()
    declare(server, validation="val.jsonl.zst", test="test.jsonl")
    with pytest.raises(UserError, match=r"val\.jsonl\.zst is cut short"):
        list_eval_files(DATASET, SourceSpec(name="s", path=DATASET))


def test_only_the_folders_that_are_needed_are_listed(server):
    for name in ("en/a", "de/a", "de/b"):
        put(server, f"{name}.jsonl", f"in {name}")
    assert texts(f"{DATASET}@refs/convert/parquet/de/b.jsonl") == ["in de/b"]
    assert server.listed == {"de/b.jsonl"}
    declare(server, train="en/*.jsonl", test="de/*.jsonl")
    assert texts(DATASET) == texts(f"{DATASET}/en") == ["in en/a"]
    assert "de/a.jsonl" not in server.listed


def test_a_repository_without_a_card_gives_each_row_once_and_no_notes(server):
    put(server, "rows.jsonl", "the row")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["the row"]}), server.folder / "rows.parquet")
    for name in ("DATASHEET.md", "method.md", "requirements.txt", "build.py"):
        (server.folder / name).write_text("About the rows")
    assert texts(DATASET) == ["the row"]


def test_a_saved_dataset_on_the_hub_is_read_by_its_split(server):
    splits = {name: datasets.Dataset.from_dict({"text": [f"in {name}"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(server.folder)
    assert texts(DATASET, split="test") == texts(f"{DATASET}/test") == ["in test"]


@pytest.mark.parametrize("content", ["question,answer\nIs it late?,1\n", '{"question": "Is it late?", "answer": 1}'])
def test_classes_get_the_names_that_the_card_gives_them(server, content):
    (server.folder / ("train.jsonl" if content.startswith("{") else "train.csv")).write_text(content)
    classes = {"class_label": {"names": {"0": "early", "1": "late"}}}
    features = [{"name": "question", "dtype": "string"}, {"name": "answer", "dtype": classes}]
    server.card = {"dataset_info": {"features": features}}
    assert read(DATASET).trained == [["late<|im_end|>"]]


@pytest.mark.parametrize("request_path", ["/api/datasets/owner/name", "/revision/", "/tree/", "/resolve/"])
def test_the_hubs_rate_limit_is_waited_out(pile, monkeypatch, request_path):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    pile.limited = {request_path: 1}
    assert texts(DATASET) == ["in train/00", "in train/01"]
    assert 299 <= sum(waits) <= 301


def test_a_file_that_a_card_names_is_never_passed_over(server, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    put(server, "a.jsonl", "in a")
    put(server, "b.jsonl", "in b")
    declare(server, train=["a.jsonl", "b.jsonl"], test=["a.jsonl", "gone.jsonl"])
    server.limited = {"/paths-info/": 1}
    assert texts(DATASET) == ["in a", "in b"]
    with pytest.raises(UserError, match=r"names gone\.jsonl, which the dataset does not have"):
        read(DATASET, split="test")


@pytest.mark.parametrize("key", ["data_files", "data_dir"])
@pytest.mark.parametrize("place", ["file://{}", "a::{}", "../../..{}"])
def test_a_card_cannot_name_files_outside_its_dataset(server, tmp_path, key, place):
    server.card = {"configs": [{"config_name": "default", key: place.format(tmp_path)}]}
    with pytest.raises(UserError, match="outside the dataset"):
        read(DATASET)


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        (DATASET, {"split": "dev2"}, "no split dev2.*train, test, validation"),
        (DATASET, {"revision": "v9"}, "no revision v9"),
        (DATASET, {"subset": "books"}, "no subset books"),
        ("hf://datasets/owner/other", {}, "datasets/owner/other does not exist, or needs access"),
        ("hf://owner/name", {}, "Write hf://datasets/OWNER/NAME"),
    ],
)
def test_what_the_hub_lacks_is_named(pile, path, settings, message):
    with pytest.raises(UserError, match=message):
        read(path, **settings)


def test_a_url_may_be_a_file_a_folder_or_a_glob(pile):
    assert texts(f"{pile.url}/val.jsonl.zst?signature=secret") == ["in val"]
    assert texts(f"{pile.url}/train/") == texts(f"{pile.url}/*/*.zst") == ["in train/00", "in train/01"]
    with pytest.raises(UserError, match=r"gone\.jsonl answers 404") as raised:
        read(f"{pile.url}/gone.jsonl?signature=secret")
    assert "secret" not in str(raised.value)


def test_a_dropped_connection_goes_on_from_where_it_broke(server):
    rows = [row["text"] for row in documents(300)]
    put(server, "rows.jsonl.zst", *rows)
    server.drop_after, server.drops = 1000, 10**6
    assert texts(f"{server.url}/rows.jsonl.zst") == rows
    assert {1000, 2000, 3000} <= {start for _, start in server.requests}


def test_a_server_that_ignores_ranges_repeats_no_row(server):
    rows = [row["text"] for row in documents(300)]
    put(server, "rows.jsonl", *rows)
    server.honours_range, server.drop_after, server.drops = False, 30_000, 3
    assert texts(f"{server.url}/rows.jsonl") == rows


def test_a_server_that_stays_away_is_named_and_not_taken_for_the_end_of_the_file(server, monkeypatch):
    monkeypatch.setattr("mixtune_data.files.web.OUTAGE_SECONDS", 0.1)
    put(server, "rows.jsonl.zst", *(row["text"] for row in documents(300)))
    server.honours_range, server.drop_after, server.drops = False, 1000, 10**6
    with pytest.raises(RunError, match=r"rows\.jsonl\.zst stopped answering at byte 1000"):
        read(f"{server.url}/rows.jsonl.zst")


def confine(monkeypatch, *allowed):
    for name, value in Confinement(allowed).as_environment().items():
        monkeypatch.setenv(name, value)


def test_a_confined_run_follows_no_redirect_out_of_its_prefixes(server, monkeypatch):
    put(server, "open/rows.jsonl", "open rows")
    put(server, "closed/rows.jsonl", "closed rows")
    server.redirects = {"/open/in.jsonl": "/open/rows.jsonl", "/open/out.jsonl": "/closed/rows.jsonl"}
    confine(monkeypatch, f"{server.url}/open")
    assert texts(f"{server.url}/open/in.jsonl") == ["open rows"]
    with pytest.raises(UserError, match="may not read"):
        read(f"{server.url}/open/out.jsonl")
    assert not [path for path, _ in server.requests if path.startswith("/closed")]


@pytest.mark.parametrize("target", ["closed", "closed/rows.jsonl"])
def test_a_confined_run_follows_no_link_out_of_a_folder(tmp_path, monkeypatch, target):
    write_rows(tmp_path / "closed/rows.jsonl", questions(2))
    write_rows(tmp_path / "open/own.jsonl", questions(2))
    (tmp_path / "open/link.jsonl").symlink_to(tmp_path / target)
    assert read(tmp_path / "open").tally.rows_kept == 4
    confine(monkeypatch, str(tmp_path / "open"))
    with pytest.raises(UserError, match="may not read"):
        read(tmp_path / "open")


@pytest.mark.slow
def test_sources_and_run_folder_in_a_bucket_give_the_batches_of_a_disk(tmp_path, tiny_model, s3_bucket):
    write_rows(tmp_path / "in/client.jsonl", questions(40))
    for shard in range(3):
        write_rows(tmp_path / f"in/general/{shard}.jsonl", documents(20, seed=shard))
    Location(tmp_path / "in").copy_to(Location(s3_bucket) / "in")

    def digests(root):
        general = {"name": "general", "path": f"{root}/in/general/*.jsonl", "replay": True}
        run = Run(root, tiny_model, {"name": "client", "path": f"{root}/in/client.jsonl"}, general)
        return [batch.info.digest for batch in run.batches()]

    assert digests(s3_bucket) == digests(tmp_path) != []
