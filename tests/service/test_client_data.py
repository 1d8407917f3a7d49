"""Tables from Python, uploaded documents and written rows, on the service."""

import pytest

from mixtune.client import Client
from mixtune.client.local_files import open_upload
from mixtune.errors import UserError
from mixtune.spec.job import stored_spec
from mixtune_service.inputs import confinement, located
from tests.data import made_documents as made
from tests.data.jobs import read
from tests.service.site import SOURCES, spec

WRITER = "http://127.0.0.1:9/v1"


@pytest.fixture
def site(make_site):
    return make_site(allowed_judges=[WRITER])


def test_a_dataset_or_a_dataframe_is_a_source(site):
    import datasets
    import pandas

    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "late"])})
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 0, 1]}, features).select([2])
    frame = pandas.DataFrame({"question": ["é/1", "2"], "answer": ["one", 2]}).set_index("question")
    settings = spec(sources=[dataset, {"name": "faq", "path": frame}])
    with site.listening() as url, Client(url) as client:
        job = client.submit(settings)
        with pytest.raises(UserError, match="has to be uploaded"):
            client.submit(settings, upload=False)
    first, second = (read(source.path) for source in located(stored_spec(job.spec), site.store).sources)
    assert (first.trained, second.trained) == ([["late<|im_end|>"]], [["one<|im_end|>"], ["2<|im_end|>"]])
    assert "é/1" in second.texts[0]


def test_an_uploads_text_is_kept_beside_it_and_goes_with_it(site, http, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
    (tmp_path / "docs/files/2026").mkdir(parents=True)
    (tmp_path / "docs/files/2026/a.epub").write_bytes(made.epub())
    with open_upload(str(tmp_path / "docs")) as (name, content):
        file_id = http.post("/v1/files", files={"file": (name, content.read())}).json()["id"]
    (source,) = located(stored_spec(spec(sources=[{"path": file_id}])), site.store).sources
    with monkeypatch.context() as confined:
        for name, value in confinement([file_id], site.store).as_environment().items():
            confined.setenv(name, value)
        assert "Boats for hire" in read(source.path).texts[0]
    assert any(f"{file_id}/extracted/" in name for name in site.store.places.root.files())
    http.delete(f"/v1/files/{file_id}")
    assert (site.store.places.root.files(), (tmp_path / "cache").exists()) == ({}, False)


@pytest.mark.parametrize(
    ("writer", "key"), [({"url": "http://127.0.0.1:10/v1", "model": "m"}, "url"), ({"model": "/srv/other"}, "model")]
)
def test_a_writer_that_the_operator_has_not_allowed_is_refused(http, writer, key):
    refused = http.post("/v1/jobs", json=spec(sources=[{**SOURCES[0], "synthesize": writer}]))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, f"sources[0].synthesize.{key}")


def test_written_rows_are_downloaded_once_they_are_there(site, http):
    source = {**SOURCES[0], "name": "../faq", "synthesize": {"url": WRITER, "model": "m"}}
    job_id = http.post("/v1/jobs", json=spec(sources=[source])).json()["id"]
    address = f"/v1/jobs/{job_id}/synthesized"
    assert [http.get(address + query).status_code for query in ("", "?source=other")] == [409, 404]
    site.run(job_id).synthesized_rows(0, "../faq").write_bytes(b"{}\n")
    assert http.get(address).content == b"{}\n"
