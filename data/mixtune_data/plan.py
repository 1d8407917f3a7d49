"""All that is fixed about a run's data before step 1. It is stored as `data/plan.json`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic import BaseModel, ConfigDict

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune_data.batch import Counts
from mixtune_data.examples.codec import TokenizerFacts
from mixtune_data.examples.encoder import Recipe
from mixtune_data.examples.tally import place
from mixtune_data.files.file import DataFile
from mixtune_data.order import Shuffle
from mixtune_data.rows.content import Objective


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True)


class Problem(_Stored):
    level: Literal["warning", "error"] = "warning"
    source: str | None = None
    file: str | None = None
    line: int | None = None
    message: str
    param: str | None = None
    """The setting at fault."""

    def __str__(self) -> str:
        """As one line that names its place."""
        where = [f"Source {self.source!r}"] * (self.source is not None)
        where += [place(self.file, self.line or 0)] if self.file else []
        return f"{', '.join(where)}: {self.message}" if where else self.message


class SourcePlan(_Stored):
    name: str
    index: int
    streamed: bool
    files: list[DataFile]
    eval_files: list[DataFile]
    piece_length: int
    max_length: int | None = None
    """Of replay, which does not follow where the other sources' long rows raised `train.max_length`."""
    rows_read: int
    """Like the next three, of a sample if the source is streamed."""
    rows_kept: int
    rows_held_out: int
    skipped: dict[str, int]
    train: Counts
    """One pass, without the held-out rows. An estimate if the source is streamed."""
    held_out: Counts
    held_out_keys: list[str]
    """Of a streamed source, whose rows are left out as they come by."""
    longest: int
    typical_length: float
    """The mean length of the example in which a random token lies."""
    shared_tokens: int = 0
    """How many an example usually shares with another at its beginning, such as a system prompt's."""
    eval_rows: int = 0
    """The different rows that are evaluated, from the holdout or from `eval_path`."""
    chat: bool = False
    """Whether any of them can be a conversation."""
    objective: Objective = "sft"
    """As the spec gives it, or as the rows' shape shows."""
    good_share: float = 1.0
    """For KTO: the share of the trained rows whose answer is marked as good."""
    shuffle: Shuffle = Shuffle()
    """Of a streamed source."""
    metrics: list[str] = []
    """As the spec gives them, or as the answers' shape shows."""
    labels: list[str] = []
    """Every answer, commonest first, if they are a small set."""
    repeated_rows: int = 0
    """Held-out rows that repeat a trained row, exactly or nearly. `held_out` has them only if it has no others."""
    repeats: Counts = Counts()
    """Those of them that are stored apart, so that a test file can also be scored whole."""
    screened: bool = False
    """Whether its rows are searched for keys and personal details."""
    written_from: list[DataFile] = []
    """With `synthesize`, the source's own files. `files` then holds the written rows."""

    @property
    def file_names(self) -> list[str]:
        return [file.name for file in self.files]


class DataPlan(_Stored):
    format_version: Literal[1, 2] = 2
    """A streamed source's rows are ordered and encoded during the run, by the rules of this version."""
    spec: JobSpec
    """With `max_length`, the batch size and the Hub datasets' commits filled in."""
    sources: list[SourcePlan]
    tokenizer: TokenizerFacts
    stop_token_ids: list[int]
    """The tokens that end what was trained, and those at which the base model stopped."""
    steps: int
    """An estimate, unless `train.steps` ends the run."""
    shares: dict[str, float]
    """As asked, over the whole run, in the mix's unit."""
    problems: list[Problem]
    system_prompt: str | None = None
    """The one that every trained conversation outside replay opens with, if there is one."""

    @property
    def begin_alike(self) -> bool:
        """Whether most of some source's tokens are in a beginning that its examples share."""
        return any(2 * source.shared_tokens > source.typical_length for source in self.sources)

    def recipe(self, source: SourcePlan) -> Recipe:
        """What the source was surveyed with, so that its stream gives the same examples."""
        settings = self.spec.sources[source.index].model_copy(update={"objective": source.objective})
        max_length = source.max_length or self.spec.train.max_length or source.longest
        return Recipe(settings, max_length, source.piece_length, self.format_version, source.screened)

    @property
    def sizes(self) -> dict[str, Counts]:
        return {source.name: source.train for source in self.sources}

    @property
    def longest(self) -> int:
        """No example has more tokens."""
        return max(source.longest for source in self.sources)

    @property
    def fingerprint(self) -> str:
        contents = [(source.name, [(file.size, file.digest) for file in source.files]) for source in self.sources]
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:32]


class SourceError(UserError):
    """A mistake in one source. `detail` is the message without the source's name."""

    source: str
    detail: str


@contextmanager
def blaming(name: str, index: int, setting: str = "path") -> Iterator[None]:
    """Names the source in the errors of the code that reads it."""
    try:
        yield
    except SourceError:
        raise
    except UserError as error:
        named = SourceError(f"Source {name!r}: {error}", error.param or f"sources[{index}].{setting}")
        named.source, named.detail = name, str(error)
        raise named from None
