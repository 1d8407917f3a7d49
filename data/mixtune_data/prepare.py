"""Makes a run folder ready to feed workers, or checks that it still is."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from mixtune.runs import written
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec, SourceSpec
from mixtune_data.examples.table import Entries
from mixtune_data.files.fingerprint import fingerprinted, relocated
from mixtune_data.files.listing import Listing, list_eval_files, list_files, with_earlier
from mixtune_data.plan import DataPlan, SourcePlan, blaming
from mixtune_data.store import Part, is_prepared, load_held_out, load_plan, save_plan, save_table
from mixtune_data.streams import Stream, ray_stream_above
from mixtune_data.survey.growing import as_pinned, wait_for_rows
from mixtune_data.survey.job import LongestFit, complete, locate
from mixtune_data.survey.sizes import forecast
from mixtune_data.survey.source import Bench, Progress, SourceSurvey
from mixtune_data.synthesis.written_rows import Synthesize
from mixtune_data.tokenizer import encoder_of, load_tokenizer

__all__ = ["DataPlan", "check_unchanged", "load_held_out", "load_plan", "prepare"]

_SMALL_SOURCE_BYTES = 4 << 20


def prepare(
    spec: JobSpec,
    folder: RunFolder,
    on_progress: Callable[[str], None],
    stream: Stream | None = None,
    *,
    longest_fit: LongestFit | None = None,
    synthesize: Synthesize | None = None,
) -> DataPlan:
    """Tokenises the counted sources, picks the held-out rows and stores the plan. Raises what `inspect` calls errors.

    For a run that has started (it has its `spec.json`) nothing is tokenised again: the data is only checked.
    `longest_fit` bounds the default of `train.max_length`. `synthesize` is needed if a source asks for it.
    """
    if folder.holds_run() and is_prepared(folder):
        on_progress("Checking that the data is unchanged")
        stored = load_plan(folder)
        if (plan := check_unchanged(spec, folder)) != stored:
            save_plan(plan, folder)
        return plan
    with tempfile.TemporaryDirectory(prefix="mixtune-") as scratch:
        return _prepare(spec, folder, on_progress, stream, Path(scratch), longest_fit, synthesize)


def _prepare(
    spec: JobSpec,
    folder: RunFolder,
    on_progress: Callable[[str], None],
    stream: Stream | None,
    scratch: Path,
    longest_fit: LongestFit | None,
    synthesize: Synthesize | None,
) -> DataPlan:
    def find(source: SourceSpec) -> Listing:
        return (
            wait_for_rows(source, source.wait_for_rows, on_progress)
            if source.wait_for_rows
            else list_files(source.path, source)
        )

    def show(progress: Progress) -> None:
        on_progress(f"Reading {progress.source}: {progress.rows:,} rows ({progress.fraction:.0%})")

    tokenizer = load_tokenizer(spec.model)
    survey = locate(spec, find)
    encoder, tokenise = encoder_of(tokenizer, spec.model), stream or ray_stream_above(_SMALL_SOURCE_BYTES)
    bench = Bench(encoder, tokenise, scratch, show, on_ray=stream is None, synthesize=synthesize)
    complete(survey, bench, longest_fit, stop_at_error=True)
    if survey.plan is None:
        raise survey.errors[0]
    on_progress("Storing the data")
    tokenizer.save_pretrained(scratch / "tokenizer")
    with written.replacing(folder, written.DATA):
        Location(scratch / "tokenizer").copy_to(folder.data / "tokenizer")
        sources = [
            _store(one, plan, folder, scratch) for one, plan in zip(survey.sources, survey.plan.sources, strict=True)
        ]
        plan = survey.plan.model_copy(update={"sources": sources})
        save_plan(plan, folder)
    return plan


def _store(survey: SourceSurvey, plan: SourcePlan, folder: RunFolder, scratch: Path) -> SourcePlan:
    if survey.scan and not plan.streamed and plan.train.examples:
        save_table(folder, plan.index, "train", survey.scan.tokens_file, survey.scan.index_file)
    held_out: dict[Part, Entries | None] = {"eval": survey.evaluated if plan.held_out.examples else None}
    held_out["repeats"] = survey.repeats if plan.repeats.examples else None
    for part, entries in held_out.items():
        if (scan := survey.eval_scan or survey.scan) and entries is not None:
            table = scan.table(entries)
            table.tokens.tofile(scratch / "eval.tokens")
            table.entries.tofile(scratch / "eval.index")
            save_table(folder, plan.index, part, scratch / "eval.tokens", scratch / "eval.index")
    with blaming(plan.name, plan.index):
        digested = {key: fingerprinted(getattr(plan, key), streamed=False) for key in ("eval_files", "written_from")}
        digested["files"] = fingerprinted(plan.files, streamed=plan.streamed or _is_sample(survey.source))
        return plan.model_copy(update=digested)


def _is_sample(source: SourceSpec) -> bool:
    """Its files may be far too large to hash, and the run has its rows."""
    return source.limit is not None and source.synthesize is None


def check_unchanged(spec: JobSpec, folder: RunFolder) -> DataPlan:
    """The stored plan, for the spec's paths and limits. Raises `UserError` if the data's content differs.

    It needs no Ray and writes nothing. All other settings of the data must be those of the stored run.
    """
    stored = load_plan(folder)
    chosen = {
        f"train.{key}": getattr(stored.spec.train, key) for key in ("max_length", "batch_tokens", "batch_examples")
    }
    for index, (now, then) in enumerate(zip(spec.sources, stored.spec.sources, strict=True)):
        chosen[f"sources[{index}].revision"] = then.revision if now.path.startswith("hf://") else None
    spec = spec.changed(chosen)
    sources = [_found_again(*each) for each in zip(stored.sources, spec.sources, stored.spec.sources, strict=True)]
    ahead = forecast(spec, sources)
    return stored.model_copy(
        update={"spec": spec, "sources": sources, "steps": ahead.steps, "shares": ahead.shares(spec.mix.unit)}
    )


def _found_again(plan: SourcePlan, source: SourceSpec, before: SourceSpec) -> SourcePlan:
    """Files on the Hub are pinned to a commit, so they need no check."""
    files, eval_files = plan.written_from or plan.files, plan.eval_files
    if source.path != before.path or not source.path.startswith("hf://"):
        with blaming(plan.name, plan.index):
            found = with_earlier(list_files(source.path, source), files)
            found = as_pinned(found, files) if source.wait_for_rows else found
            files = relocated(files, fingerprinted(found, streamed=plan.streamed or _is_sample(source)))
    if (path := source.eval_path) and (path != before.eval_path or not path.startswith("hf://")):
        with blaming(plan.name, plan.index, "eval_path"):
            found = with_earlier(list_eval_files(path, source), eval_files)
            eval_files = relocated(eval_files, fingerprinted(found, streamed=False))
    return plan.model_copy(update={"written_from" if plan.written_from else "files": files, "eval_files": eval_files})
