"""What does not stop a run but may ruin it, in words."""

from collections.abc import Iterator, Sequence

from mixtune.spec import JobSpec, SourceSpec
from mixtune_data.examples.encoder import Encoder
from mixtune_data.examples.tally import RowCase
from mixtune_data.files.file import has_lines
from mixtune_data.mix.schedule import watched_sources
from mixtune_data.plan import Problem, SourcePlan
from mixtune_data.rows.columns import ROLES, as_yaml, looks_conversational, plain_name
from mixtune_data.rows.record import CHOSEN_AWAY, FILTERED, SECRET, UNCLEAR_FLAG
from mixtune_data.survey.cleaning import personal_details
from mixtune_data.survey.holdout import MIN_ROWS
from mixtune_data.survey.objective import preference_warnings
from mixtune_data.survey.scan import Scan
from mixtune_data.survey.sizes import Forecast, suitable_epochs
from mixtune_data.survey.source import SourceSurvey
from mixtune_data.synthesis.material import Material

MANY_PASSES = 4
LORA_TOKENS = 100_000_000
_DETAILS_SHOWN = 30
_ROWS_A_LABEL = 5

_NOTES = {
    "answer_cut": "one question with its answer is longer than train.max_length, so the answer is cut off before its "
    "end, and no end of turn is trained there. Raise that limit if the model and the memory allow it, or set "
    "`overflow: drop`.",
    "answers_left_out": "a question alone fills train.max_length, so its answer is left out. The others are trained.",
    "no_end_of_turn": "the chat template writes no end-of-turn token after an answer, so none is trained there.",
    "reasoning_dropped": "the chat template has no place for an answer's reasoning, which is therefore not trained. "
    "To train it, make it part of the answer's text.",
    "json_answer": "the answer is an object or a list, and is trained as its JSON. If only a value inside it is "
    "meant, name that in the source by its path, such as `columns: {answer: output.value}`.",
    "system_in_user": "the chat template takes no system message there, so its text opens the user's message.",
    "unknown_characters": "the tokenizer has no token for some characters, and trains its unknown token instead.",
    "tools_dropped": "the chat template does not show the tools' definitions, so the model never sees them.",
    "no_group": "the group_by column is empty, so the row is held out or trained on its own.",
    "control_text": "the text spells a control token of the model. It is trained as ordinary text.",
}


def counted(number: int, noun: str = "row") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def source_warnings(survey: SourceSurvey) -> Iterator[Problem]:
    name = survey.source.name
    if survey.material:
        yield from material_warnings(survey.source, survey.material)
    elif survey.scan:
        yield from personal_details(survey.source, survey.scan.tally, survey.scan.file_names)
    for scan in filter(None, (survey.scan, survey.eval_scan)):
        yield from _skipped_rows(name, scan)
        yield from _noted_rows(name, scan)
        yield from _unused_columns(name, scan, replay=survey.source.replay)
    yield from _repeated_rows(survey)
    for message in (*survey.listing.warnings, *survey.sample_warnings, *_about_the_source(survey)):
        yield Problem(source=name, message=message)


def material_warnings(source: SourceSpec, material: Material) -> Iterator[Problem]:
    yield from personal_details(source, material.tally, material.file_names)
    yield from _skipped_rows(source.name, material)


def _at(name: str, scan: Scan | Material, case: RowCase, message: str) -> Problem:
    file = scan.file_names[case.file]
    return Problem(source=name, file=file, line=case.line if case.line and has_lines(file) else None, message=message)


def _skipped_rows(name: str, scan: Scan | Material) -> Iterator[Problem]:
    """Broken rows by what is wrong with them, with their lines. Rows that a setting or mark filters go together."""
    for reason, rows in scan.tally.skipped.most_common():
        if reason in (*CHOSEN_AWAY, SECRET):
            continue
        groups: dict[str, list[RowCase]] = {}
        for case in scan.tally.cases[reason]:
            is_new = not groups or (reason not in (*FILTERED, UNCLEAR_FLAG) and len(groups) < _DETAILS_SHOWN)
            groups.setdefault(case.detail if is_new or case.detail in groups else next(reversed(groups)), []).append(
                case
            )
        unnamed = rows - len(scan.tally.cases[reason])
        for number, (first, *others) in enumerate(groups.values(), 1):
            more = len(others) + unnamed * (number == len(groups))
            lines = _lines(scan, first, others[:_DETAILS_SHOWN] if reason in FILTERED else others, more)
            yield _at(
                name,
                scan,
                first,
                f"{first.detail} It is skipped ({reason})."
                + f" So {'is' if more == 1 else 'are'} {more:,} more{lines}." * bool(more),
            )


def _lines(scan: Scan | Material, first: RowCase, cases: Sequence[RowCase], rows: int) -> str:
    names = [scan.file_names[case.file] for case in cases]
    if names and not any(map(has_lines, names)):
        return f": {', '.join(names)}{', ...' * (rows > len(names))}"
    places = [
        f"{scan.file_names[case.file]}:" * (case.file != first.file) + str(case.line) for case in cases if case.line
    ]
    return f", at line {', '.join(places)}{', ...' * (rows > len(places))}" if places else ""


def _in_rows(rows: int) -> str:
    return "In this row" if rows == 1 else f"In this row and {rows - 1:,} more"


def _noted_rows(name: str, scan: Scan) -> Iterator[Problem]:
    for key, rows in scan.tally.notes.most_common():
        if key in _NOTES:
            yield _at(name, scan, scan.tally.cases[key][0], f"{_in_rows(rows)}, {_NOTES[key]}")


def _unused_columns(name: str, scan: Scan, *, replay: bool) -> Iterator[Problem]:
    """Only those whose names suggest that they matter. The inspection lists all."""
    may_be_class = not (replay or scan.tally.has_chat)
    for column, rows in scan.tally.unused.most_common():
        if not column.startswith(("message.", "part.")) and (
            looks_conversational(column) or (may_be_class and plain_name(column) in ROLES["topic"])
        ):
            remark = (
                f"the column {column!r} is not trained. If it should be, name it in the source's columns or template; "
                f"if not, set `ignore: [{as_yaml(column)}]`."
            )
            yield _at(name, scan, scan.tally.first_unused[column], f"{_in_rows(rows)}, {remark}")


def _repeated_rows(survey: SourceSurvey) -> Iterator[Problem]:
    """A few in a holdout are only counted: they are left out, and nothing needs mending."""
    plan, scan = survey.plan, survey.eval_scan or survey.scan
    if plan is None or scan is None or survey.repeats is None or not plan.repeated_rows:
        return
    if survey.only_repeats:
        effect = "No other held-out row is left, so the scores show what the model remembers. Give new rows."
    elif plan.repeats.examples or plan.repeated_rows > plan.eval_rows:
        effect = "Such rows count neither for held-out loss nor for the choice of the checkpoint."
    else:
        return
    first, *others = (RowCase(*at) for at in survey.repeats[survey.repeats["piece"] == 0][["file", "line"]].tolist())
    how = f"repeats a trained row{' or its group' * bool(survey.source.group_by)}, exactly or nearly"
    lines = _lines(scan, first, others[:_DETAILS_SHOWN], len(others))
    more = f" So do{'es' * (len(others) == 1)} {len(others):,} more{lines}."
    yield _at(plan.name, scan, first, f"This held-out row {how}.{more * bool(others)} {effect}")


def _about_the_source(survey: SourceSurvey) -> Iterator[str]:
    source, plan, scan = survey.source, survey.plan, survey.scan
    if plan is None or scan is None:
        return
    formats = scan.tally.formats
    yield from preference_warnings(plan.objective, scan.tally)
    if plan.objective == "sft" and (pairs := survey.own_objectives["dpo"]):
        yield f"Most rows are no pairs, so of the {counted(pairs, 'pair')} only the chosen answer is trained."
    if plan.objective == "sft" and source.beta != SourceSpec.model_fields["beta"].default:
        yield "beta has no effect, since the objective is sft."
    if survey.duplicates > 0.1 * plan.rows_kept:
        yield (
            f"{survey.duplicates:,} of {plan.rows_kept:,} rows repeat an earlier row, and "
            "are trained that much more often. `dedupe: exact` keeps the first of each."
        )
    if (
        source.holdout is None
        and source.weight != 0
        and not plan.streamed
        and plan.rows_held_out > 0.3 * plan.rows_kept
    ):
        yield (
            f"{plan.rows_held_out:,} of {plan.rows_kept:,} rows are held out, because "
            f"rows with one {source.group_by or 'question'} stay together. Set holdout lower."
        )
    if scan.tally.has_chat and not (source.replay or plan.streamed or source.weight == 0):
        yield from _too_few_rows(plan, chosen=source.holdout is not None)
    if source.system and not scan.tally.has_chat:
        yield "system has no effect, since no row is a conversation or a question with its answer."
    if source.answer_markers and "text" not in formats:
        yield "answer_markers has no effect, since no row is plain text."
    if source.overlap and not scan.tally.notes["split"] and scan.tally.notes["cut"]:
        yield "overlap has no effect, since long rows are cut. Set `overflow: split`."


def _too_few_rows(plan: SourcePlan, *, chosen: bool) -> Iterator[str]:
    """`chosen` says that the user has set the holdout."""
    trained = max(plan.rows_kept - plan.rows_held_out, plan.train.examples * (not plan.chat))  # A document is many.
    if trained < max(MIN_ROWS, _ROWS_A_LABEL * len(plan.labels)):
        of_labels = f" on {len(plan.labels)} labels" * bool(plan.labels)
        yield (
            f"Only {counted(trained)} can be trained{of_labels}. The model will learn their form and little else. "
            + ("Give each label 10 rows or more." if plan.labels else "Give 50 rows or more.")
        )
    if not (plan.held_out.examples or chosen):
        yield f"No row is held out, so nothing shows what was learned. Give {MIN_ROWS} different ones, or an eval_path."


def run_warnings(
    spec: JobSpec,
    plans: Sequence[SourcePlan],
    forecast: Forecast,
    encoder: Encoder,
    *,
    has_chat: bool,
    context_limit: int | None,
) -> list[Problem]:
    messages = [*_about_the_run(spec, forecast, context_limit), *(_about_stopping(spec, encoder) if has_chat else ())]
    watched = watched_sources(spec)
    by_source = [
        Problem(source=plan.name, message=message)
        for plan in plans
        for message in _about_its_part(spec, plan, forecast, watched=plan.name in watched)
    ]
    by_source += _about_documents(spec, plans) if encoder.facts.has_template else ()
    return by_source + [Problem(message=message) for message in messages]


def _about_documents(spec: JobSpec, plans: Sequence[SourcePlan]) -> Iterator[Problem]:
    asked_about = {source.path for source in spec.sources if source.synthesize}
    message = (
        "A chat model that is trained on pages learns to go on with them, and seldom to answer from them. For "
        "answers, set `synthesize: true`; to train the text as it is, `format: text`."
    )
    for plan, source in zip(plans, spec.sources, strict=True):
        is_meant = source.replay or source.weight == 0 or source.format == "text" or source.path in asked_about
        if not is_meant and any(file.kind == "extracted" for file in plan.files):
            yield Problem(source=plan.name, message=message)


def _about_its_part(spec: JobSpec, plan: SourcePlan, forecast: Forecast, *, watched: bool) -> Iterator[str]:
    source, passes = spec.sources[plan.index], forecast.passes[plan.name]
    if passes > max(MANY_PASSES, 0 if source.replay else suitable_epochs([plan])) + 0.05:
        advice = "Give it more rows or a lower weight, or shorten the run."
        yield f"It is repeated {passes:,.1f} times, and the model may learn it by heart. {advice}"
    if watched and not plan.held_out.examples:
        yield "With weight 0 and no held-out rows it is neither trained nor evaluated."
    for phase in spec.mix.schedule:
        if plan.name not in phase.weights and source.weight != 0:
            yield f"mix.schedule does not name it at {phase.at:g}, so from there it is not trained."


def _about_the_run(spec: JobSpec, forecast: Forecast, context_limit: int | None) -> Iterator[str]:
    ranks = spec.compute.max_workers // spec.compute.sequence_parallel
    examples = spec.train.batch_examples or max(round(forecast.total.examples / forecast.steps), 1)
    if ranks > examples:
        yield (
            f"A step has about {counted(examples, 'example')} for {ranks} workers, so some will be idle. "
            "Use fewer workers or a larger batch."
        )
    if (
        spec.tune.method == "lora"
        and "method" not in spec.tune.model_fields_set
        and forecast.total.tokens > LORA_TOKENS
    ):
        yield f"LoRA, the default, has little room for {forecast.total.tokens:,} tokens. Consider `tune.method: full`."
    if context_limit and (spec.train.max_length or 0) > context_limit:
        yield (
            f"train.max_length ({spec.train.max_length:,}) is above the {context_limit:,} tokens that "
            "the model was made for."
        )


def _about_stopping(spec: JobSpec, encoder: Encoder) -> Iterator[str]:
    if not encoder.facts.has_template:
        yield "The model has no chat template, so it gets mixtune's plain one, which is exported with it."
    for closer in encoder.chat.closers[:1]:
        token = encoder.codec.added_ids.get(closer)
        learns_tokens = spec.tune.also_train if spec.tune.method == "lora" else "embeddings" not in spec.tune.freeze
        if token is None:
            yield (
                f"The chat template ends a turn with {closer}, which is no token of this tokenizer, so "
                "generation will not stop there. Use a template made for this model."
            )
        elif token not in encoder.facts.model_stop_ids and not learns_tokens:
            yield (
                f"The chat template ends a turn with {closer}, at which the base model does not stop. If that token "
                "was never trained, the tuned model will not stop either, because its embedding stays frozen. "
                + ("Set `tune.also_train: [embeddings]`." if spec.tune.method == "lora" else "Unfreeze the embeddings.")
            )
