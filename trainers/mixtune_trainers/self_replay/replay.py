"""Self-replay in the training loop. Every public method but `examples`, `deciding` and `weight` is a collective."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from os.path import commonprefix

from mixtune.runs.events import NoticeEvent
from mixtune.spec import SelfReplaySpec
from mixtune_data.batch import Example
from mixtune_data.order import permutation
from mixtune_data.plan import DataPlan
from mixtune_data.self_replay import KEPT, client_sources
from mixtune_data.store import load_sample
from mixtune_data.survey.sizes import forecast
from mixtune_trainers.answers.questions import Wording
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.phases import RunPhase
from mixtune_trainers.self_replay.changes import Change, write_changes
from mixtune_trainers.self_replay.drift import change, drift_of
from mixtune_trainers.self_replay.languages import Languages
from mixtune_trainers.self_replay.loss import Base, Openings, OwnAnswers, deciding_tokens, held
from mixtune_trainers.self_replay.prompts import belongs_to_task, foreign_openings
from mixtune_trainers.self_replay.samples import GENERAL_TOKENS, TASK_TOKENS, direction_sources, sample
from mixtune_trainers.self_replay.share import USUAL_SHARE, share_for
from mixtune_trainers.self_replay.state import ENGLISH, HELD_OUT, HELD_OUT_IN_FORM, SelfReplayState, long_prompt_tokens
from mixtune_trainers.self_replay.writing import LONG_TOKENS, OwnAnswer, Writer, answers_key
from mixtune_trainers.step.generation import Request
from mixtune_trainers.training.generator import Generator
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Assignment
from mixtune_trainers.training.messenger import Messenger
from mixtune_trainers.training.scoring import Scorer

_EXCHANGES = {
    "Hello!": "Hello! How can I help you today?",
    "What is two plus two?": "Two plus two is four.",
    "Thank you, that is all.": "You're welcome! Have a great day.",
}
_ENDS_ITS_TURN = math.log(0.1)
_TASK_ROWS, _CHANGES_SHOWN = 512, 4


class SelfReplay:
    def __init__(
        self,
        settings: SelfReplaySpec,
        assignment: Assignment,
        plan: DataPlan,
        scorer: Scorer,
        generator: Generator,
        messenger: Messenger,
        ranks: Ranks,
    ) -> None:
        self.settings = settings
        self._assignment, self._plan = assignment, plan
        self._scorer, self._generator, self._messenger, self._ranks = scorer, generator, messenger, ranks
        self._held_out: list[OwnAnswer] = []
        self._pools: list[list[tuple[Example, Base]]] = []
        """The prompts that the model wrote, the user's, and those that it wrote in the client's form."""

    def begin(self) -> SelfReplayState | None:
        """At step 0. None if the model turns out to be no chat model."""
        if self._assignment.spec.self_replay is None and not self._ends_its_turn():
            message = "The base model does not end its turns as a chat model does, so its own answers are not replayed."
            self._messenger.report(NoticeEvent(level="info", message=message))
            return None
        self._messenger.report(NoticeEvent(level="info", message=KEPT))
        plan, key = self._plan, answers_key(self._assignment, self._plan, self._wording)
        state = SelfReplayState.sized(plan.steps, forecast(plan.spec, plan.sources).total.tokens / plan.steps, key)
        self._messenger.enter(RunPhase.WRITING)
        lengths = [self._own_lengths(prompts) for prompts in self._task_prompts.values()]
        state = state.with_form(plan.steps, self._languages(state), long_prompt_tokens(lengths))
        self.load(state)
        return state

    def load(self, state: SelfReplayState) -> None:
        writer = self._writer
        held_out, written = self._usable(writer.written(state), HELD_OUT)
        held_out_in_form, in_form = self._usable(writer.in_form(state), HELD_OUT_IN_FORM)
        self._held_out = held_out + held_out_in_form
        users = [one for one in writer.answered(state, self._assignment.own_prompts) if one.answer_ids]
        clients = Openings.of(self._task_rows.values())
        self._pools = [[held(one, clients) for one in own] for own in (written, users, in_form)]

    @cached_property
    def deciding(self) -> dict[str, Collection[int]]:
        """The first tokens of each supervised source's voice or labels."""
        supervised = (source.name for source in self._plan.sources if source.objective == "sft")
        return {name: deciding_tokens(self._task_rows.get(name, [])) for name in supervised}

    def start_adapters(self, engine: Engine) -> None:
        """At step 0. Has them read what sets the client's rows apart from the own answers."""
        cost, seed = engine.step.shared_token_cost, self._assignment.spec.seed
        sources = direction_sources(self._plan)
        if cost is None or not sources:
            return
        task = [one for source in sources for one in self._task_rows[source.name]]
        own = [example for pool in self._pools for example, _ in pool]
        task, general = (
            sample([examples[at] for at in permutation(len(examples), seed, "directions")], tokens, cost)
            for examples, tokens in ((task, TASK_TOKENS), (own, GENERAL_TOKENS))
        )
        if task and general:
            engine.start_adapters(task, general)

    def examples(self, state: SelfReplayState, step: int) -> OwnAnswers:
        """They follow from the step alone. The user's prompts are half of them."""
        _, has_users, has_form = map(bool, self._pools)
        in_form = state.form.per_step if state.form and has_form else 0
        written, in_form = (count // (1 + has_users) for count in (state.per_step, in_form))
        examples = []
        for number, (pool, most) in enumerate(zip(self._pools, (written - in_form, written, in_form), strict=True)):
            count = min(most, len(pool))
            order = permutation(len(pool), self._assignment.spec.seed, "self-replay", number)
            examples += [pool[order[((step - 1) * count + taken) % len(pool)]] for taken in range(count)]
        return dict(examples)

    def weight(self, state: SelfReplayState) -> float:
        """Beside the mix's loss, whose weight is 1."""
        share = self.settings.share or (USUAL_SHARE if state.form else self._share)
        return state.pressure * share / (1 - share)

    def measured(self, state: SelfReplayState) -> SelfReplayState:
        return state.after_evaluation(self._changes(), self.settings.max_drift)

    def holds(self) -> bool:
        return drift_of(self._changes()) <= self.settings.max_drift

    def store_changes(self, step: int) -> None:
        """The held-out answers that changed most, as the model gives them now, which is that of `step`."""
        changed = sorted(zip(self._changes(), self._held_out, strict=True), key=lambda pair: -pair[0])
        worst = [one for _, one in changed[:_CHANGES_SHOWN]]
        requests = [Request(one.prompt_ids, min(len(one.answer_ids) + 4, LONG_TOKENS)) for one in worst]
        made = self._generator.answers(requests, self._wording, may_stop=False)
        if self._ranks.rank == 0:
            text = self._wording.text
            changes = [
                Change(prompt=one.prompt, base=text(one.answer_ids, one.prompt_ids), tuned=text(now, one.prompt_ids))
                for one, now in zip(worst, made, strict=True)
            ]
            write_changes(self._assignment.folder, step, changes)

    @cached_property
    def _share(self) -> float:
        """Only adapters that are aimed at the client's rows can do with less, and never the user's own prompts."""
        if self.settings.prompts or not direction_sources(self._plan):
            return USUAL_SHARE
        return share_for(self._task_rows.values())

    @cached_property
    def _wording(self) -> Wording:
        return Wording.of_run(self._assignment.folder, self._plan)

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self._assignment, self._plan, self._wording, self._generator, self._ranks)

    def _changes(self) -> list[float]:
        """Of the held-out answers' openings."""
        openings = [one.opening() for one in self._held_out]
        scored = self._scorer.log_probs([one.example() for one in openings])
        return [
            change(one.log_probs, now.view(len(one.log_probs), -1).numpy())
            for one, now in zip(openings, scored, strict=True)
        ]

    def _ends_its_turn(self) -> bool:
        """Many models that were never tuned for chat have a template too, and their answers are not worth keeping."""
        wording = self._wording
        endings = (
            OwnAnswer(
                prompt=prompt,
                prompt_ids=[*wording.of_prompt(prompt).tokens, *wording.encoded(answer)],
                answer_ids=wording.stops[:1],
            ).example()
            for prompt, answer in _EXCHANGES.items()
        )
        return bool(wording.stops) and any(one.sum() > _ENDS_ITS_TURN for one in self._scorer.log_probs(list(endings)))

    def _languages(self, state: SelfReplayState) -> list[str]:
        """Those of the client's that can be replayed. One rank decides, and only it loads the identifier."""
        languages, decides = Languages(), self._ranks.rank == 0
        found = self._ranks.gather(languages.of_sources(self._task_prompts.values()) if decides else [])[0]
        tried = {one: self._writer.tried(state, one) for one in found if one in foreign_openings()}
        spoken = [one for one, exchanges in tried.items() if decides and languages.is_spoken(one, exchanges)]
        spoken = self._ranks.gather(spoken)[0]
        for one in (one for one in found if one not in (ENGLISH, *spoken)):
            why = "the base model does not answer in it" if one in tried else "self-replay writes no prompts in it"
            message = (
                f"Your prompts seem to be in the language `{one}`, but {why}. Other questions in that language may "
                "get your task's answers. List those that must not in a file, as `self_replay.prompts`."
            )
            self._messenger.report(NoticeEvent(level="warning", message=message))
        return [one for one in found if one in (ENGLISH, *spoken)]

    def _own_lengths(self, prompts: Sequence[str]) -> list[int]:
        """Without an instruction that begins them all. A step computes that once, so its match would cost too much."""
        shared = len(commonprefix(prompts))  # noqa: RUF071
        return [len(self._wording.encoded(one[shared:])) for one in prompts]

    def _usable(self, written: Sequence[OwnAnswer], held_out: int) -> tuple[list[OwnAnswer], list[OwnAnswer]]:
        """Those that are held out, and those that are trained."""
        task = [one for prompts in self._task_prompts.values() for one in prompts]
        of_task = belongs_to_task([one.prompt for one in written], task, [one.request or one.prompt for one in written])
        usable = [(at, one) for at, one in enumerate(written) if one.answer_ids and not of_task[at]]
        return [one for at, one in usable if at < held_out], [one for at, one in usable if at >= held_out]

    @cached_property
    def _task_prompts(self) -> dict[str, list[str]]:
        return {name: [self._wording.of_example(one).prompt for one in rows] for name, rows in self._task_rows.items()}

    @cached_property
    def _task_rows(self) -> dict[str, list[Example]]:
        """Some of each of the client's sources. A streamed one has only its held-out rows at hand."""
        folder = self._assignment.folder
        return {
            source.name: load_sample(folder, source, "eval" if source.streamed else "train", _TASK_ROWS)
            for source in client_sources(self._plan.spec, self._plan.sources)
        }
