"""The dry run: what would be trained, and what is wrong. These models are the JSON of `mixtune inspect`."""

import functools
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.estimate import Estimate, Work
from mixtune.spec import JobSpec, SourceSpec
from mixtune.spec.synthesis import SynthesisSpec
from mixtune_data.batch import Example, Limit
from mixtune_data.documents.extraction import document_of
from mixtune_data.examples.codec import Codec
from mixtune_data.examples.tally import AnswerLengths, Tally
from mixtune_data.files.file import DataFile, has_lines
from mixtune_data.files.listing import Listing, list_files
from mixtune_data.plan import DataPlan, Problem, SourceError
from mixtune_data.rows.content import Objective
from mixtune_data.rows.headings import column_names
from mixtune_data.self_replay import KEPT, settings_for
from mixtune_data.streams import local_stream
from mixtune_data.survey.cleaning import repeated_rows
from mixtune_data.survey.growing import complete_part
from mixtune_data.survey.job import LongestFit, Survey, complete, locate
from mixtune_data.survey.sizes import Forecast
from mixtune_data.survey.source import Bench, Progress, SourceSurvey
from mixtune_data.survey.warnings import source_warnings
from mixtune_data.synthesis.material import BarePrompt, Excerpt, Material
from mixtune_data.synthesis.written_rows import stand_ins
from mixtune_data.tokenizer import encoder_of, load_tokenizer

_CONTEXT_TOKENS = 8
_DOCUMENTS_SHOWN, _CHARACTERS_SHOWN = 100, 5000


class Segment(BaseModel):
    text: str
    trained: bool


class SampleAnswer(BaseModel):
    good: bool
    segments: list[Segment]


class RowSample(BaseModel):
    file: str
    line: int
    input_ids: list[int]
    loss_mask: list[int]
    segments: list[Segment]
    """Of a preference row, the prompt alone."""
    answers: list[SampleAnswer]
    """The chosen and the rejected answer, or the one that is good or bad. None in a supervised row."""


class PreferenceReport(BaseModel):
    good: int
    bad: int
    good_tokens: float
    """The mean length of a good answer."""
    bad_tokens: float
    longer_wins: float
    """How often a good answer is longer than a bad one."""


class LengthBin(BaseModel):
    up_to: int
    """Tokens before any cut. A bin starts above half of this."""
    rows: int


class Overflow(BaseModel):
    """What `train.max_length` does to the rows."""

    rows_split: int
    rows_cut: int
    answers_cut: int
    tokens_cut: int


class DocumentReport(BaseModel):
    file: str
    pages: int | None
    characters: int
    text: str
    """Its beginning."""
    fault: str | None


class PassageReport(BaseModel):
    file: str
    headings: str
    text: str


class SynthesisReport(BaseModel):
    """The rows are not written yet. The source's other figures are of stand-ins, as many as may be written."""

    model: str
    passages: int
    prompts: int
    samples: list[PassageReport]


class SourceReport(BaseModel):
    """The counts include held-out rows. With `sampled` they are of a sample."""

    name: str
    format: str | None
    """The commonest of `formats`."""
    formats: dict[str, int]
    objective: Objective
    preference: PreferenceReport | None
    unused: dict[str, int]
    """The keys of which nothing is trained, each with its rows. One inside a message is named `message.KEY`."""
    columns: list[str]
    """Of the first rows. Empty for a streamed source that can be trained as it is."""
    files: int
    stored_bytes: int
    sampled: bool
    estimated_rows: int
    rows_read: int
    rows_kept: int
    rows_held_out: int
    eval_rows: int | None
    """The rows kept of `eval_path`, or of the validation split beside the source."""
    repeated_rows: int
    """Held-out rows that repeat a trained row, exactly or nearly."""
    metrics: list[str]
    labels: list[str]
    skipped: dict[str, int]
    duplicates: int
    near_duplicates: int | None
    other_answers: int | None
    """Rows with an earlier row's prompt and another answer. Neither kind is looked for in replay."""
    sensitive: dict[str, int]
    """The rows that hold `keys`, `cards`, `accounts`, `emails` or `phones`, whatever `redact` does with them."""
    documents: list[DocumentReport]
    """The first 100 whose text was extracted."""
    synthesis: SynthesisReport | None
    examples: int
    tokens: int
    loss_tokens: int
    lengths: list[LengthBin]
    overflow: Overflow
    samples: list[RowSample]


class Part(BaseModel):
    """A source's part of the whole run."""

    passes: float
    shares: dict[str, float]
    """In `examples`, `tokens` and `loss_tokens`."""


class Compute(BaseModel):
    hardware: str
    description: str
    settings: dict[str, bool | int | str]
    memory_bytes: int
    """The estimated peak of one worker, on its device."""
    device_memory_bytes: int
    host_memory_bytes: int
    trainable_parameters: int
    frozen_parameters: int


class PlanReport(BaseModel):
    """All but `steps` is missing while a source has an error."""

    steps: int = 0
    limit: Limit | None = None
    tokens: int | None = None
    max_length: int | None = None
    batch_tokens: int | None = None
    batch_examples: int | None = None
    unit: str | None = None
    sources: dict[str, Part] = {}
    compute: Compute | None = None
    self_replay: str | None = None
    """What it keeps, in words, if it is on."""


class InspectionReport(BaseModel):
    sources: list[SourceReport] = []
    plan: PlanReport = Field(default_factory=PlanReport)
    problems: list[Problem] = []
    work: list[Work] = []
    """Of each run: one, unless it is a sweep."""
    estimate: Estimate | None = None

    @property
    def failed(self) -> bool:
        return any(problem.level == "error" for problem in self.problems)


def as_problem(error: UserError) -> Problem:
    if isinstance(error, SourceError):
        return Problem(level="error", source=error.source, message=error.detail, param=error.param)
    return Problem(level="error", message=str(error), param=error.param)


def inspect_data(
    spec: JobSpec, samples: int, on_progress: Callable[[Progress], None], longest_fit: LongestFit | None = None
) -> tuple[InspectionReport, DataPlan | None]:
    """Goes on after an error in one source, so that all of them can be mended at once. Writes nothing that stays."""
    spec = spec.model_copy(update={"model": base_model.pin(spec.model)})
    encoder = encoder_of(load_tokenizer(spec.model), spec.model)
    survey = locate(spec, _as_it_is_now)
    with tempfile.TemporaryDirectory(prefix="mixtune-") as scratch:
        synthesize = functools.partial(stand_ins, Path(scratch))
        bench = Bench(encoder, local_stream, Path(scratch), on_progress, samples, synthesize=synthesize)
        complete(survey, bench, longest_fit, stop_at_error=False)
        duplicates = [problem for one in survey.sources for problem in _duplicates(one, encoder.codec)]
        sources = [_source_report(one, spec.sources[one.index], encoder.codec, samples) for one in survey.sources]
    inspection = InspectionReport(
        sources=sources,
        plan=_plan_report(survey.plan, survey.forecast) if survey.plan and survey.forecast else PlanReport(),
        problems=[*map(as_problem, survey.errors), *_warnings(survey), *duplicates],
    )
    return inspection, survey.plan


def _as_it_is_now(source: SourceSpec) -> Listing:
    listing = list_files(source.path, source)
    if source.wait_for_rows is None:
        return listing
    remark = f"Training waits for {source.wait_for_rows:,} rows; these figures are of the rows that are there now."
    return replace(complete_part(listing, source), warnings=[*listing.warnings, remark])


def _warnings(survey: Survey) -> list[Problem]:
    """What is said about the lines of stand-ins would only mislead."""
    found = survey.plan.problems if survey.plan else [each for one in survey.sources for each in source_warnings(one)]
    stood_in = {(one.source.name, file.name) for one in survey.sources if one.material for file in one.listing.files}
    return [problem for problem in found if (problem.source, problem.file) not in stood_in]


def _duplicates(survey: SourceSurvey, codec: Codec) -> list[Problem]:
    survey.look_for_duplicates(codec)
    return [*repeated_rows(survey.source, survey.scan, survey.alike)] if survey.scan and survey.alike else []


def _source_report(survey: SourceSurvey, given: SourceSpec, codec: Codec, samples: int) -> SourceReport:
    scan, material, alike = survey.scan, survey.material, survey.alike
    tally = scan.tally if scan else Tally()
    files = survey.own_files or survey.listing.files
    documents = [file for file in survey.own_files if file.kind == "extracted"][:_DOCUMENTS_SHOWN]
    return SourceReport(
        name=survey.source.name,
        format=max(tally.formats, key=tally.formats.__getitem__, default=None),
        formats=tally.formats,
        objective=survey.plan.objective if survey.plan else survey.source.objective or "sft",
        preference=_preference_report(tally.answers) if tally.answers.good or tally.answers.bad else None,
        unused={} if material else tally.unused,
        columns=[] if survey.streamed and survey.plan else column_names(files, given),
        files=len(files),
        stored_bytes=sum(file.size for file in files),
        sampled=survey.streamed,
        estimated_rows=round(survey.total_rows),
        rows_read=tally.rows_read,
        rows_kept=tally.rows_kept,
        rows_held_out=_rows_held_out(survey),
        eval_rows=survey.eval_scan.tally.rows_kept if survey.eval_scan else None,
        repeated_rows=survey.plan.repeated_rows if survey.plan and not material else 0,
        metrics=survey.plan.metrics if survey.plan and not material else given.metrics or [],
        labels=survey.plan.labels if survey.plan and not material else [],
        skipped=(material.tally if material else tally).skipped,
        duplicates=survey.duplicates,
        near_duplicates=int(np.count_nonzero(alike.near >= 0)) if alike else None,
        other_answers=int(np.count_nonzero(alike.prompt >= 0)) if alike else None,
        sensitive=(material.tally if material else tally).sensitive,
        documents=[report for file in documents if (report := _document_report(file, given))],
        synthesis=_synthesis_report(material, given.synthesize, samples) if material and given.synthesize else None,
        examples=scan.counts.examples if scan else 0,
        tokens=scan.counts.tokens if scan else 0,
        loss_tokens=scan.counts.loss_tokens if scan else 0,
        lengths=[LengthBin(up_to=up_to, rows=rows) for up_to, rows in sorted(tally.lengths.items())],
        overflow=Overflow(
            rows_split=tally.notes["split"],
            rows_cut=tally.notes["cut"],
            answers_cut=tally.notes["answer_cut"],
            tokens_cut=tally.tokens_cut,
        ),
        samples=[_sample(example, codec) for example in (scan.samples if scan and not material else [])],
    )


def _document_report(file: DataFile, source: SourceSpec) -> DocumentReport | None:
    try:
        text, pages, _, fault = document_of(file, source.encoding)
    except UserError:  # It cannot be opened, which is among the problems.
        return None
    return DocumentReport(
        file=file.name,
        pages=pages or None,
        characters=len(text),
        text=text[:_CHARACTERS_SHOWN],
        fault=fault and fault[1],
    )


def _synthesis_report(material: Material, settings: SynthesisSpec, samples: int) -> SynthesisReport:
    excerpts = [item for item in material.items if isinstance(item, Excerpt)]
    return SynthesisReport(
        model=settings.model,
        passages=len(excerpts),
        prompts=sum(isinstance(item, BarePrompt) for item in material.items),
        samples=[PassageReport(file=one.file, headings=one.headings, text=one.text) for one in excerpts[:samples]],
    )


def _rows_held_out(survey: SourceSurvey) -> int:
    if (plan := survey.plan) is None:
        return 0
    is_from_split = survey.eval_scan is not None and survey.source.eval_path is None
    return plan.eval_rows if is_from_split else plan.rows_held_out


def _preference_report(answers: AnswerLengths) -> PreferenceReport:
    def mean(lengths: Counter[int]) -> float:
        return sum(length * rows for length, rows in lengths.items()) / max(lengths.total(), 1)

    return PreferenceReport(
        good=answers.good.total(),
        bad=answers.bad.total(),
        good_tokens=mean(answers.good),
        bad_tokens=mean(answers.bad),
        longer_wins=answers.longer_wins,
    )


def _sample(example: Example, codec: Codec) -> RowSample:
    file, _, line = example.origin.rpartition(":")
    sequences = example.sequences()
    prompt_end = example.branches[0] + 1 if example.branches else example.tokens
    answers = [
        SampleAnswer(good=example.good and index == 0, segments=_segments(sequence, prompt_end, sequence.tokens, codec))
        for index, sequence in enumerate(sequences if example.branches else ())
    ]
    return RowSample(
        file=file,
        line=int(line) if has_lines(file) else 0,
        input_ids=example.input_ids.tolist(),
        loss_mask=example.loss_mask.astype(int).tolist(),
        segments=_segments(sequences[0], 0, prompt_end, codec),
        answers=answers,
    )


def _segments(example: Example, start: int, end: int, codec: Codec) -> list[Segment]:
    ids, mask, segments = example.input_ids.tolist(), example.loss_mask, []
    changes = start + 1 + np.flatnonzero(np.diff(mask[start:end]))
    for stop in [*changes.tolist(), end]:
        # Decoded after some tokens before it, since a decoder may drop the space that begins its first token.
        origin = max(start - _CONTEXT_TOKENS, 0)
        before, text = codec.decode(ids[origin:start]).rstrip("\ufffd"), codec.decode(ids[origin:stop])
        text = text.rstrip("\ufffd") if stop < len(ids) else text
        segments.append(Segment(text=text[len(before) :], trained=bool(mask[start])))
        start = stop
    return segments


def _plan_report(plan: DataPlan, forecast: Forecast) -> PlanReport:
    shares = {unit: forecast.shares(unit) for unit in ("examples", "tokens", "loss_tokens")}
    train = plan.spec.train
    return PlanReport(
        steps=plan.steps,
        limit=forecast.limit,
        tokens=forecast.total.tokens,
        max_length=train.max_length,
        batch_tokens=train.batch_tokens,
        batch_examples=train.batch_examples,
        unit=plan.spec.mix.unit,
        self_replay=KEPT if settings_for(plan.spec, plan.sources, chat_model=plan.tokenizer.has_template) else None,
        sources={
            name: Part(passes=passes, shares={unit: shares[unit][name] for unit in shares})
            for name, passes in forecast.passes.items()
        },
    )
