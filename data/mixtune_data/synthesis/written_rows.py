"""The rows that come of `synthesize`, as lines of JSON, and the settings with which they are read."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

from mixtune.spec import SourceSpec
from mixtune_data.files.file import READER_VERSION, DataFile
from mixtune_data.files.listing import Listing
from mixtune_data.rows.json_values import as_text, parse_json
from mixtune_data.rows.record import Row
from mixtune_data.synthesis.material import Answered, BarePrompt, Excerpt, Material

Synthesize = Callable[[int, SourceSpec, Material], Listing]
"""From a source, with its index, to the file of its written rows."""

_OF_THE_MATERIAL = ("where", "limit", "min_chars", "template", "answer_markers", "encoding", "sheet")
_QUESTION_CHARS, _ANSWER_CHARS = 70, 140


def about_excerpt(excerpt: Excerpt, question: str, answer: str, source: SourceSpec, model: str) -> str:
    origin = asdict(excerpt)
    origin["passage"], group = origin.pop("number"), origin.pop("group")
    row = {source.columns.prompt or "question": question, source.columns.answer or "answer": answer}
    row |= {source.group_by: group} if source.group_by and group else {}
    return _line(row, model, origin)


def with_answer(prompt: BarePrompt, answer: str, model: str) -> str:
    row = parse_json(prompt.row) | {prompt.answer_column: answer}
    return _line(row, model, {"file": prompt.file, "line": prompt.line})


def _line(row: Row, model: str, origin: Row) -> str:
    return as_text(row | {"written_by": model, "origin": origin}) + "\n"


def reading_settings(source: SourceSpec, *, has_questions: bool = False) -> SourceSpec:
    changes = {key: SourceSpec.model_fields[key].get_default(call_default_factory=True) for key in _OF_THE_MATERIAL}
    changes["columns"] = source.columns.model_copy(update={"text": None})
    changes["format"] = "auto" if source.format == "text" else source.format
    if source.metrics is None and source.train_on != "all" and has_questions:
        changes["metrics"] = ["chrf"]  # An answer comes once for each wording, and would pass for a label.
    return source.model_copy(update=changes | {"stream": False, "ignore": [*source.ignore, "written_by", "split"]})


def listing_of(url: str, size: int, warnings: list[str]) -> Listing:
    return Listing([DataFile(url, url.rpartition("/")[2], size, reader_version=READER_VERSION)], warnings=warnings)


def stand_ins(scratch: Path, index: int, source: SourceSpec, material: Material) -> Listing:
    """As many rows as a model may write, and about as long, so that a dry run can size the job."""
    file = scratch / f"{index}-stand-ins.jsonl"
    with file.open("w", encoding="utf-8", errors="replace") as output:
        output.writelines(_stand_ins(source, material))
    return listing_of(str(file), file.stat().st_size, [])


def _stand_ins(source: SourceSpec, material: Material) -> Iterator[str]:
    assert source.synthesize is not None
    for place, item in enumerate(material.items):
        match item:
            case Answered():
                yield item.row + "\n"
            case BarePrompt():
                yield with_answer(item, "An answer of the model. " * (source.synthesize.max_tokens // 24 + 1), "")
            case Excerpt():
                for number in range(source.synthesize.questions * source.synthesize.wordings):
                    question = f"{item.text[:_QUESTION_CHARS]} ({place}, {number})"
                    yield about_excerpt(item, question, f"{item.text[-_ANSWER_CHARS:]} ({number})", source, "")
