"""From a source's material to the file of its written rows. What an earlier command wrote is not written again."""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.folder import RunFolder
from mixtune.spec import JobSpec, ModelSpec, SourceSpec
from mixtune.spec.synthesis import BASE, SynthesisSpec
from mixtune_data.files.listing import Listing
from mixtune_data.synthesis.material import Answered, BarePrompt, Excerpt, Item, Material
from mixtune_data.synthesis.written_rows import about_excerpt, listing_of, with_answer
from mixtune_data.tokenizer import encoder_of, load_tokenizer
from mixtune_trainers.synthesis.questions import Fact, Outcome, ask_about, subject_of
from mixtune_trainers.synthesis.stored import Parts, Receipt, RowsFile
from mixtune_trainers.synthesis.writer import Writer

_VERSION = 1
_DROPPED = {
    "unsupported": "answers that their passage does not support",
    "needs_passage": "questions that speak of the passage",
    "no_question": "passages that gave no question",
    "unanswered": "prompts whose answer was empty, refused or longer than max_tokens",
}

Open = list[tuple[str, Excerpt | BarePrompt]]
"""What is still to be written, each with its key."""


@dataclass(frozen=True)
class _Author:
    name: str
    identity: str
    open: Callable[[], Writer]


@dataclass(frozen=True)
class Synthesizer:
    spec: JobSpec
    """With its model pinned."""
    folder: RunFolder
    say: Callable[[str], None]
    on_ray: bool = False
    """Whether a model is loaded on a device of the cluster, instead of in this process."""

    def __call__(self, index: int, source: SourceSpec, material: Material) -> Listing:
        settings, param = source.synthesize, f"sources[{index}].synthesize"
        assert settings is not None
        author, rows = self._author(settings, param), RowsFile(self.folder, index, source.name)
        keys = [_key(item, author, settings) for item in material.items]
        whole = _hash(keys, material.items, source.columns.prompt, source.columns.answer, source.group_by)
        if (receipt := rows.current(whole)) is None:
            outcomes = self._outcomes(dict(zip(keys, material.items, strict=True)), author, source.name, settings)
            dropped = sum((outcome.dropped for outcome in outcomes.values()), Counter[str]())
            if not any(outcome.facts for outcome in outcomes.values()):
                advice = "Name a larger one in synthesize.model, or one behind synthesize.url."
                raise UserError(f"{author.name} wrote no row that can be used ({_losses(dropped)}). {advice}", param)
            lines = (
                _lines(item, outcomes.get(key), source, author) for key, item in zip(keys, material.items, strict=True)
            )
            receipt = rows.write(whole, (line for some in lines for line in some), dropped)
        return listing_of(rows.file.url, rows.file.size(), [_outcome(author, receipt, rows)])

    def _author(self, settings: SynthesisSpec, param: str) -> _Author:
        if settings.url:
            from mixtune_trainers.synthesis.remote import RemoteWriter

            return _Author(
                settings.model, settings.model, functools.partial(RemoteWriter, settings, settings.url, param)
            )
        try:
            model = self.spec.model if settings.model == BASE else base_model.pin(ModelSpec(path=settings.model))
        except UserError as error:
            raise UserError(f"synthesize.model, without a url, is loaded here. {error}", f"{param}.model") from None
        model = model.model_copy(update={"new_tokens": []})
        path = model.path or model.weights or ""
        name = base_model.service_id(path) or (path if base_model.on_hub(model) else path.rpartition("/")[2])
        if not encoder_of(load_tokenizer(model), model).facts.has_template:
            advice = "Name a chat model in synthesize.model, or one behind synthesize.url."
            raise UserError(f"{name} is no chat model, and cannot write questions. {advice}", param)
        opener = functools.partial(_load, model, self.spec.compute.device, param)
        return _Author(name, base_model.fingerprint(model), opener)

    def _outcomes(
        self, items: dict[str, Item], author: _Author, source: str, settings: SynthesisSpec
    ) -> dict[str, Outcome]:
        parts = Parts(self.folder)
        wanted = {key: item for key, item in items.items() if not isinstance(item, Answered)}
        outcomes = parts.load()
        if missing := [(key, item) for key, item in wanted.items() if key not in outcomes]:

            def show(done: int) -> None:
                done += len(wanted) - len(missing)
                self.say(
                    f"Writing rows for {source} with {author.name}: {done:,} of {len(wanted):,} passages and prompts"
                )

            show(0)
            work = functools.partial(_write, missing, author.open, settings, parts)
            if self.on_ray and not settings.url:
                self._on_device(work, lambda: show(_count_written(parts, missing)))
            else:
                work(show)
            outcomes = parts.load()
        return {key: outcomes[key] for key in wanted}

    def _on_device(self, work: Callable[[], None], on_wait: Callable[[], None]) -> None:
        from mixtune_trainers.compare.on_device import on_device
        from mixtune_trainers.driver.placement import Placement

        on_device(work, Placement(self.spec.compute).need, on_wait)


def _count_written(parts: Parts, missing: Open) -> int:
    """Parts are written in order, and named for their last key."""
    lasts = parts.last_keys()
    return max((count for count, (key, _) in enumerate(missing, 1) if key in lasts), default=0)


def _load(model: ModelSpec, device: str, param: str) -> Writer:
    from mixtune_trainers.synthesis.local import LocalWriter

    return LocalWriter(model, device, param)


def _write(
    missing: Open,
    open_writer: Callable[[], Writer],
    settings: SynthesisSpec,
    parts: Parts,
    on_done: Callable[[int], None] = lambda done: None,
) -> None:
    writer = open_writer()
    for start in range(0, len(missing), writer.at_once):
        part = missing[start : start + writer.at_once]
        excerpts = {key: item for key, item in part if isinstance(item, Excerpt)}
        prompts = {key: item for key, item in part if isinstance(item, BarePrompt)}
        outcomes = dict(zip(excerpts, ask_about([*excerpts.values()], writer, settings), strict=True))
        outcomes |= zip(prompts, _answer([*prompts.values()], writer, settings), strict=True)
        parts.add({key: outcomes[key] for key, _ in part})
        on_done(start + len(part))


def _answer(prompts: Sequence[BarePrompt], writer: Writer, settings: SynthesisSpec) -> list[Outcome]:
    requests = [[{"role": role, "content": text} for role, text in prompt.messages] for prompt in prompts]
    return [
        Outcome(facts=[Fact(wordings=[], answer=text)])
        if text and is_whole
        else Outcome(dropped=Counter(["unanswered"]))
        for text, is_whole in writer.replies(requests, settings.max_tokens, is_users_limit=True)
    ]


def _key(item: Item, author: _Author, settings: SynthesisSpec) -> str:
    match item:
        case Excerpt():
            return _hash(author.identity, subject_of(item), item.text, settings.questions, settings.wordings)
        case BarePrompt():
            return _hash(author.identity, item.messages, settings.max_tokens)
    return ""


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii((_VERSION, *values)).encode()).hexdigest()[:32]


def _lines(item: Item, outcome: Outcome | None, source: SourceSpec, author: _Author) -> Iterator[str]:
    if isinstance(item, Answered):
        yield item.row + "\n"
    for fact in outcome.facts if outcome else ():
        if isinstance(item, Excerpt):
            yield from (about_excerpt(item, wording, fact.answer, source, author.name) for wording in fact.wordings)
        elif isinstance(item, BarePrompt):
            yield with_answer(item, fact.answer, author.name)


def _losses(dropped: Counter[str]) -> str:
    return "; ".join(f"{_DROPPED[reason]}: {count:,}" for reason, count in dropped.most_common())


def _outcome(author: _Author, receipt: Receipt, rows: RowsFile) -> str:
    losses = f" Left out were {_losses(receipt.dropped)}." * bool(receipt.dropped)
    return f"Its {receipt.rows:,} rows, written with {author.name}, are in synthesized/{rows.file.name}.{losses}"
