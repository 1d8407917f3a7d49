"""The answers of the workers' own model: all rows for the base and the delivered step, and a sample in between.

Every public method is a collective.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from jinja2 import TemplateError

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.events import NoticeEvent, SourceEval
from mixtune_data.batch import Example
from mixtune_data.plan import DataPlan
from mixtune_trainers.answers.choice import questions_of
from mixtune_trainers.answers.questions import Question, Wording
from mixtune_trainers.answers.sample import HeldOut, Sample
from mixtune_trainers.answers.stored import Answer, Answers
from mixtune_trainers.metrics import catalog
from mixtune_trainers.step.generation import Request
from mixtune_trainers.training.base_results import BaseResults
from mixtune_trainers.training.generator import GenerationError, Generator
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Assignment
from mixtune_trainers.training.messenger import Messenger
from mixtune_trainers.training.scoring import Scorer
from mixtune_trainers.training.state import finite

_ROWS_WORTH_A_NOTICE = 100
_MOST_MISTAKES_WEIGHED = 2000


class Answering:
    def __init__(
        self,
        assignment: Assignment,
        plan: DataPlan,
        rows: tuple[HeldOut, HeldOut],
        sample: Sample,
        generator: Generator,
        scorer: Scorer,
        ranks: Ranks,
        messenger: Messenger,
        base: BaseResults,
    ) -> None:
        """`rows` are the held-out ones, and those that repeat a trained row."""
        self._spec, self._folder, self._plan = assignment.spec, assignment.folder, plan
        self._sources = {source.name: source for source in plan.sources}
        self._rows, self._sample = rows, sample
        self._generator, self._scorer, self._ranks, self._messenger = generator, scorer, ranks, messenger
        self._base = base
        self._too_long = 0
        self._step = 0
        self._made: dict[int, list[int]] = {}
        """At `_step`, by question."""
        self._failure: str | None = None

    def answer_all(self, step: int) -> None:
        """Sends the driver the answers of the model as it is now, which is that of `step`."""
        if len(self._questions) >= _ROWS_WORTH_A_NOTICE:
            model = f"the model of step {step}" if step else "the base model"
            message = f"Answering {len(self._questions):,} held-out rows with {model}."
            self._messenger.report(NoticeEvent(level="info", message=message))
        rows = self._answers(step, range(len(self._questions)), may_stop=True)
        if step:
            self._weigh_mistakes(rows)
        too_long = f"The model's context is too short for {self._too_long} of the prompts." if self._too_long else None
        self._messenger.report(Answers(step=step, rows=rows, left_out=self._failure or too_long))

    def with_metrics(self, step: int, name: str, result: SourceEval) -> SourceEval:
        if not (size := self._sample.during.get(name)) or not self._questions:
            return result
        clean = [index for index, one in enumerate(self._questions) if one.source == name and not one.repeat]
        rows = self._answers(step, clean[:size], may_stop=False)
        # One rank scores, since a user's function may not give all the same figure.
        figures = self._ranks.gather(self._figures(step, name, rows) if self._ranks.rank == 0 else {})[0]
        return result.model_copy(update={"metrics": figures | result.metrics, "answered_rows": len(rows)})

    @cached_property
    def _wording(self) -> Wording:
        return Wording.of_run(self._folder, self._plan)

    @cached_property
    def _questions(self) -> list[Question]:
        if not (self._spec.eval.prompts or self._rows[0]):
            return []
        try:
            asked = questions_of(self._spec, self._plan, *self._rows, self._sample, self._wording)
        except TemplateError as error:  # It trained the rows, and may still refuse a lone prompt.
            self._give_up(GenerationError(f"The chat template refuses a prompt: {error}"))
            return []
        limit = base_model.context_limit(self._spec.model) or 2**31
        fitting = [one for one in asked if 0 < len(one.tokens) < limit]
        self._too_long = len(asked) - len(fitting)
        return [replace(one, most_new_tokens=min(one.most_new_tokens, limit - len(one.tokens))) for one in fitting]

    def _answers(self, step: int, indexes: Sequence[int], *, may_stop: bool) -> list[Answer]:
        """Empty once generation has failed."""
        if step != self._step:
            self._step, self._made = step, {}
        if not self._failure and (missing := [index for index in indexes if index not in self._made]):
            requests = [Request(self._questions[at].tokens, self._questions[at].most_new_tokens) for at in missing]
            try:
                made = self._generate(step, requests, may_stop)
                self._made.update(zip(missing, made, strict=True))
            except GenerationError as error:
                self._give_up(error)
        return [] if self._failure else [self._answer(self._questions[at], self._made[at]) for at in indexes]

    def _generate(self, step: int, requests: Sequence[Request], may_stop: bool) -> list[list[int]]:
        wording = self._wording
        compute = partial(self._generator.answers, wording=wording, may_stop=may_stop)
        kind = ("answers", sorted(wording.stops), wording.vocabulary)
        if step:
            return compute(requests)
        return self._base.of(requests, compute, kind=kind, content=lambda one: (*one.prompt, one.max_tokens))

    def _give_up(self, error: GenerationError) -> None:
        if self._spec.eval.selecting:
            raise error
        self._failure = str(error)
        self._messenger.report(NoticeEvent(message=f"The run has no answers and no metrics of them. {error}"))

    def _answer(self, question: Question, tokens: list[int]) -> Answer:
        text, limit = self._wording.text(tokens, after=question.tokens), question.most_new_tokens
        return Answer(**vars(question), max_new_tokens=limit, text=text, cut_off=len(tokens) == limit)

    def _figures(self, step: int, name: str, rows: Sequence[Answer]) -> dict[str, float | None]:
        source, cases = self._sources[name], [row.case for row in rows]
        figures: dict[str, float | None] = {}
        for metric in source.metrics:
            try:
                scored = catalog.score([metric], cases, source.labels, sent=True)
            except UserError as error:
                if step == 0 or self._spec.eval.selecting:
                    raise
                self._messenger.report(NoticeEvent(message=str(error), step=step))
            else:
                figures |= {key: finite(figure.value) for key, figure in scored.items()}
        return figures

    def _weigh_mistakes(self, rows: Sequence[Answer]) -> None:
        """Where the model is sure of another label, it is often the row that is wrong."""
        labels = {name: set(source.labels) for name, source in self._sources.items()}
        mistakes = [
            index
            for index, row in enumerate(rows)
            if row.source and row.text.strip() in labels[row.source] - {(row.reference or "").strip()}
        ][:_MOST_MISTAKES_WEIGHED]
        examples = []
        for index in mistakes:
            prompt, ending = self._questions[index].tokens, [] if rows[index].cut_off else self._wording.stops[:1]
            ids = np.array([*prompt, *self._made[index], *ending], np.int32)
            examples.append(Example("", ids, np.arange(len(ids)) >= len(prompt)))
        for index, log_probs in zip(mistakes, self._scorer.log_probs(examples) if examples else [], strict=True):
            rows[index].confidence = finite(math.exp(float(log_probs.sum())))
