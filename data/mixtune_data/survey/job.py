"""Surveys all sources of a job, and from that fixes its plan. `inspect` and `train` both go through here."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.spec import JobSpec, SourceSpec
from mixtune_data.batch import Counts
from mixtune_data.examples.encoder import Encoder, Recipe
from mixtune_data.files.listing import Listing
from mixtune_data.mix.schedule import watched_sources
from mixtune_data.plan import DataPlan, blaming
from mixtune_data.self_replay import client_sources, own_prompts, settings_for
from mixtune_data.survey import holdout, sizes
from mixtune_data.survey.guards import guard_problems
from mixtune_data.survey.source import Bench, SourceSurvey, set_repeats_apart
from mixtune_data.survey.warnings import run_warnings, source_warnings
from mixtune_data.tokenizer import token_pieces


@dataclass
class Survey:
    spec: JobSpec
    sources: list[SourceSurvey]
    errors: list[UserError] = field(default_factory=list)
    forecast: sizes.Forecast | None = None
    plan: DataPlan | None = None
    """None if there are errors."""

    @property
    def own(self) -> list[SourceSurvey]:
        return [one for one in self.sources if not one.source.replay]


def locate(spec: JobSpec, find: Callable[[SourceSpec], Listing]) -> Survey:
    """Finds every source's files first, so that a wrong path is reported before any long read."""
    survey = Survey(spec, [SourceSurvey(index, source, spec.seed) for index, source in enumerate(spec.sources)])
    for one in survey.sources:
        try:
            with blaming(one.source.name, one.index):
                one.listing = find(one.source)
        except UserError as error:
            survey.errors.append(error)
        if one.listing.revision is not None:
            one.source = one.source.model_copy(update={"revision": one.listing.revision})
    pinned = (one for one in survey.sources if one.listing.revision is not None)
    survey.spec = spec.changed({f"sources[{one.index}].revision": one.listing.revision for one in pinned})
    return survey


LongestFit = Callable[[JobSpec, int], int]
"""The most tokens of one example, up to those given, for which a job's devices have memory; 0 if for none."""


def complete(survey: Survey, bench: Bench, longest_fit: LongestFit | None, *, stop_at_error: bool) -> None:
    """Replay comes last, because the size of its pieces follows from the step, and the step from the other sources."""
    spec, watched = survey.spec, watched_sources(survey.spec)
    limit = base_model.context_limit(spec.model)
    gathered = _gather(survey, bench, stop_at_error=stop_at_error)

    def read(one: SourceSurvey, max_length: int, piece: int, eval_tokens: float = holdout.MAX_DEFAULT_TOKENS) -> None:
        if one.index in gathered and not (survey.errors and stop_at_error):
            try:
                with blaming(one.source.name, one.index):
                    recipe = Recipe(one.source, max_length, piece)
                    steers = one.source.replay and spec.mix.forgetting_budget is not None
                    one.run(bench, recipe, eval_tokens, watched=one.source.name in watched, steers=steers)
            except UserError as error:
                survey.errors.append(error)

    max_length = spec.train.max_length or limit or sizes.DEFAULT_MAX_LENGTH
    text_length = spec.train.max_length or min(max_length, sizes.DEFAULT_MAX_LENGTH)
    for one in survey.own:
        read(one, max_length, text_length)
    if spec.train.max_length is None:
        max_length = _default_max_length(survey, max_length, text_length, longest_fit, read)
        text_length = min(text_length, max_length)
    known = {one.source.name: one.plan.train for one in survey.own if one.plan}
    spec = spec.changed({"train.max_length": max_length})
    epochs = sizes.suitable_epochs(client_sources(spec, [one.plan for one in survey.own if one.plan]))
    if epochs > 1 and not (spec.train.epochs or spec.train.steps or spec.train.tokens):
        spec = spec.changed({"train.epochs": epochs})
    if not (spec.train.batch_tokens or spec.train.batch_examples):
        spec = spec.changed({"train.batch_tokens": sizes.default_batch_tokens(spec, known, text_length)})
    survey.spec = spec
    own_tokens = sum(known.values(), Counts()).tokens
    eval_tokens = min(holdout.MAX_DEFAULT_TOKENS, holdout.DEFAULT_SHARE * own_tokens or holdout.MAX_DEFAULT_TOKENS)
    for index, piece_length in sizes.replay_piece_lengths(spec, known, text_length).items():
        read(survey.sources[index], text_length, piece_length, eval_tokens)
    if not survey.errors:
        try:
            _require_known_tokens(survey)
            set_repeats_apart(survey.sources, bench.encoder.codec)
            _make_plan(survey, bench.encoder, limit)
        except UserError as error:
            survey.errors.append(error)


def _gather(survey: Survey, bench: Bench, *, stop_at_error: bool) -> set[int]:
    """The sources that can now be read."""
    gathered = set()
    for one in survey.sources:
        if one.listing.files and not (survey.errors and stop_at_error):
            try:
                with blaming(one.source.name, one.index):
                    one.gather(bench)
                gathered.add(one.index)
            except UserError as error:
                survey.errors.append(error)
    return gathered


def _default_max_length(
    survey: Survey,
    context: int,
    least: int,
    longest_fit: LongestFit | None,
    read: Callable[[SourceSurvey, int, int], None],
) -> int:
    """What the rows need. While the longest example does not fit the memory, they are read again with less."""
    length = min(context, max([least, *(one.needed_length() for one in survey.own)]))
    while True:
        # A pair's example holds two answers, and so may be longer than `length`.
        longest = max([min(least, length), *(one.bounded(length) for one in survey.own)])
        if longest_fit is None or survey.errors:
            return length
        if not 2 < (room := longest_fit(survey.spec.changed({"train.max_length": length}), longest)) < longest:
            return length
        length = max(length * room // longest, 2)
        for one in survey.own:
            if one.plan and max(one.plan.longest, one.plan.piece_length) > length:
                read(one, length, min(least, length))
                survey.errors += _too_little_memory(one, length)


def _too_little_memory(one: SourceSurvey, length: int) -> list[UserError]:
    """A limit that the user did not choose must not cost many rows their answers."""
    if one.plan is None or one.scan is None or one.source.overflow is not None:
        return []
    tally = one.scan.tally
    harmed = tally.notes["answer_cut"] + tally.notes["answers_left_out"] + tally.skipped["no_targets"]
    if harmed <= one.source.max_broken * tally.rows_read:
        return []
    message = (
        f"Source {one.source.name!r}: the memory allows about {length:,} tokens for a question with its answer, which "
        f"would cut or leave out the answers of {min(harmed, tally.rows_read):,} of {tally.rows_read:,} rows. Use "
        f"devices with more memory or a smaller model, or accept the loss with `train.max_length: {length}`."
    )
    return [UserError(message, "train.max_length")]


def _require_known_tokens(survey: Survey) -> None:
    config = base_model.read_config(survey.spec.model)
    size = (config.get("text_config") or config).get("vocab_size")
    largest = max(scan.largest_id for one in survey.sources for scan in (one.scan, one.eval_scan) if scan)
    if isinstance(size, int) and largest >= size and largest not in token_pieces(survey.spec.model):
        raise UserError(
            f"The tokenizer gives the id {largest:,}, but the model has only {size:,} tokens. "
            "Name the model's own tokenizer in model.tokenizer.",
            "model.tokenizer",
        )


def _make_plan(survey: Survey, encoder: Encoder, context_limit: int | None) -> None:
    spec, plans = survey.spec, [one.plan for one in survey.sources if one.plan]
    survey.forecast = forecast = sizes.forecast(spec, plans)
    has_chat = any(one.scan.tally.has_chat for one in survey.sources if one.scan)
    closers = encoder.chat.closers if has_chat else []
    closer_ids = [encoder.codec.added_ids[closer] for closer in closers[:1] if closer in encoder.codec.added_ids]
    problems = [problem for one in survey.sources for problem in source_warnings(one)]
    own_prompts(spec)
    replays_itself = settings_for(spec, plans, chat_model=encoder.facts.has_template) is not None
    problems += guard_problems(spec, plans, chat_model=encoder.facts.has_template and not replays_itself)
    survey.plan = DataPlan(
        spec=spec,
        sources=plans,
        tokenizer=encoder.facts,
        stop_token_ids=list(dict.fromkeys([*closer_ids, *encoder.facts.model_stop_ids])),
        steps=forecast.steps,
        shares=forecast.shares(spec.mix.unit),
        problems=problems
        + run_warnings(spec, plans, forecast, encoder, has_chat=has_chat, context_limit=context_limit),
        system_prompt=_shared_system_prompt(survey),
    )


def _shared_system_prompt(survey: Survey) -> str | None:
    watched = watched_sources(survey.spec)
    trained = (one.scan for one in survey.sources if not one.source.replay and one.source.name not in watched)
    systems = {system for scan in trained if scan for system in scan.tally.systems}
    return systems.pop() or None if len(systems) == 1 else None
