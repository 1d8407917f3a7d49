"""Reads one source before the run: all of a counted one, a sample of a streamed one."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mixtune.errors import UserError
from mixtune.spec import SourceSpec
from mixtune.spec.redact import RedactSpec
from mixtune_data.documents.extraction import extract_all
from mixtune_data.examples.codec import Codec
from mixtune_data.examples.encoder import Encoder, Recipe
from mixtune_data.examples.table import Entries, count
from mixtune_data.files.file import DataFile
from mixtune_data.files.listing import Listing, list_eval_files
from mixtune_data.order import Shuffle
from mixtune_data.plan import SourcePlan, blaming
from mixtune_data.rows.windows import WINDOW_ROWS, Reading
from mixtune_data.sensitive.screen import GRAVE
from mixtune_data.streams import Stream
from mixtune_data.survey import holdout
from mixtune_data.survey.choice import ChosenReading, fates_of, require_choices
from mixtune_data.survey.duplicates import Duplicates, find_duplicates
from mixtune_data.survey.objective import found_objective, require_clear_meaning
from mixtune_data.survey.repeats import repeats
from mixtune_data.survey.sample import choose_shuffle, rough_row_count, take_sample
from mixtune_data.survey.scan import Partition, Scan
from mixtune_data.survey.sizes import scaled
from mixtune_data.synthesis.material import Excerpt, Material, read_material
from mixtune_data.synthesis.written_rows import Synthesize, reading_settings

STREAM_ABOVE_BYTES = 10**9
_UNSEEN_MARGIN = 4


@dataclass(frozen=True)
class Progress:
    source: str
    rows: int
    fraction: float


@dataclass(frozen=True)
class Bench:
    """What every source is surveyed with."""

    encoder: Encoder
    stream: Stream
    scratch: Path
    on_progress: Callable[[Progress], None]
    samples: int = 0
    on_ray: bool = False
    synthesize: Synthesize | None = None


@dataclass
class SourceSurvey:
    """Filled in as far as the source allows, so that `inspect` can show what it saw before an error."""

    index: int
    source: SourceSpec
    seed: int
    listing: Listing = field(default_factory=lambda: Listing([]))
    own_files: list[DataFile] = field(default_factory=list)
    """Those at its path. With `synthesize`, `listing` and `source` come to stand for the rows written from them."""
    material: Material | None = None
    scan: Scan | None = None
    eval_scan: Scan | None = None
    total_rows: float = 0
    shuffle: Shuffle = field(default_factory=Shuffle)
    own_objectives: Counter[str] = field(default_factory=Counter)
    """The rows by the objective that their shape shows, if the spec gives none."""
    sample_warnings: list[str] = field(default_factory=list)
    duplicates: int = 0
    alike: Duplicates | None = None
    """Looked for only in a dry run."""
    evaluated: Entries | None = None
    repeats: Entries | None = None
    """Of held-out rows that repeat a trained row."""
    only_repeats: bool = False
    is_trained: bool = False
    plan: SourcePlan | None = None

    @property
    def streamed(self) -> bool:
        return self._is_large and self.source.limit is None

    @property
    def _is_large(self) -> bool:
        """A document's size says little about its text."""
        if self.source.stream != "auto":
            return bool(self.source.stream)
        sizes = [file.size for file in self.listing.files if file.kind != "extracted"]
        return (self.source.replay and bool(sizes)) or sum(sizes) > STREAM_ABOVE_BYTES

    def gather(self, bench: Bench) -> None:
        """Makes what has to be made before rows can be read: the documents' text, and the rows that a model writes."""
        source, self.own_files = self.source, self.listing.files
        documents = sum(file.kind == "extracted" for file in self.own_files)

        def show(done: int) -> None:
            bench.on_progress(Progress(source.name, done, done / documents))

        warnings = self.listing.warnings + extract_all(self.own_files, source.encoding, show, on_ray=bench.on_ray)
        self.listing = replace(self.listing, warnings=warnings)
        if source.synthesize is not None:
            assert bench.synthesize is not None
            self.material = read_material(self.own_files, source, self.index, self.seed)
            written = bench.synthesize(self.index, source, self.material)
            self.listing = replace(
                self.listing, files=written.files, validation=[], warnings=warnings + written.warnings
            )
            has_questions = any(isinstance(item, Excerpt) for item in self.material.items)
            self.source = reading_settings(source, has_questions=has_questions)

    def run(self, bench: Bench, recipe: Recipe, eval_tokens: float, *, watched: bool, steers: bool) -> None:
        """`eval_tokens` is what evaluating this source may cost, unless the user says how many rows."""
        source, files = self.source, self.listing.files
        recipe = replace(recipe, screened=source.redact is not None or not (source.replay or watched))
        if source.dedupe and self.streamed:
            raise UserError(
                "dedupe compares all rows, and this source is streamed. Set `stream: false`, or a `limit`.",
                f"sources[{self.index}].dedupe",
            )
        scan = self._read(bench, recipe)
        objective = source.objective or found_objective(source, scan.tally)
        recipe = replace(recipe, source=source.model_copy(update={"objective": objective}))
        self.own_objectives = scan.tally.objectives
        if scan.tally.objectives.keys() != {objective}:
            scan = self._read(bench, recipe)
        if source.dedupe or source.limit:
            with blaming(source.name, self.index, "dedupe"):
                fates = fates_of(scan, source, bench.encoder.codec, self.seed, compares_answers=objective != "sft")
            scan = self._read(bench, recipe, fates) if fates.any() else scan
        self.duplicates = scan.tally.rows_kept - scan.distinct("content")[0]
        _require_groups(scan, source)
        with blaming(source.name, self.index, "metrics"):
            metrics = _metrics(source, scan, objective)
            labels = scan.tally.answer_shapes.label_set(metrics)
        validation = [] if watched else self.listing.validation
        with blaming(source.name, self.index, "holdout"):
            rows = 0 if validation else self._rows_to_hold_out(scan, eval_tokens, len(labels), watched, steers)
            keys = _held_out_keys(scan, rows, grouped=bool(source.group_by), labelled=bool(labels), watched=watched)
        parts = scan.partition(keys)
        self.is_trained = bool(parts.train.examples) and not watched
        self.evaluated = holdout.evaluated(parts.held_out, first_pieces_only=source.replay)
        rows_held_out = int(np.count_nonzero(parts.held_out["piece"] == 0))
        eval_files: list[DataFile] = []
        if source.eval_path is not None:
            with blaming(source.name, self.index, "eval_path"):
                eval_files = list_eval_files(source.eval_path, source).files
                whole = replace(recipe, source=recipe.source.model_copy(update={"where": None}))
                own_split = source.eval_path == source.path
                self.evaluated = self._read_evaluated(eval_files, bench, recipe if own_split else whole)
        elif validation:
            eval_files = validation
            entries = self._read_evaluated(validation, bench, recipe)
            self.evaluated = holdout.at_most(entries, holdout.MAX_DEFAULT_ROWS)
            if labels and self.eval_scan:
                self.evaluated = holdout.with_every_label(self.evaluated, self.eval_scan.everything())
        if labels and self.eval_scan:
            labels += sorted(self.eval_scan.tally.answer_shapes.labels.keys() - {*labels})
        unread = scaled(scan.counts, self.total_rows / scan.tally.rows_read - 1)
        self.plan = SourcePlan(
            name=source.name,
            index=self.index,
            streamed=self.streamed,
            shuffle=self.shuffle,
            files=files,
            eval_files=eval_files,
            piece_length=recipe.piece_length,
            max_length=recipe.max_length if source.replay else None,
            rows_read=scan.tally.rows_read,
            rows_kept=scan.tally.rows_kept,
            rows_held_out=rows_held_out,
            skipped=dict(scan.tally.skipped),
            train=parts.train + unread,
            held_out=count(self.evaluated),
            held_out_keys=[f"{key:016x}" for key in keys.tolist()] if self.streamed else [],
            longest=max(parts.longest, int(self.evaluated["tokens"].max(initial=0)))
            if not self.is_sampled
            else _longest_possible(recipe.max_length, objective),
            typical_length=parts.typical_length,
            shared_tokens=scan.shared_tokens(),
            eval_rows=len(np.unique(self.evaluated["content"])),
            chat=(self.eval_scan or scan).tally.has_chat,
            objective=objective,
            good_share=_good_share(scan, parts) if objective == "kto" else 1.0,
            metrics=metrics,
            labels=labels,
            screened=recipe.screened,
            written_from=self.own_files if self.material else [],
        )

    def look_for_duplicates(self, codec: Codec) -> None:
        if self.plan and self.scan and not (self.source.replay or self.material):
            found = find_duplicates(self.scan.everything(), codec)
            compares_answers = self.plan.objective != "sft"
            self.alike = found._replace(prompt=np.full_like(found.prompt, -1)) if compares_answers else found

    def leave_out(self, is_repeat: NDArray[np.bool_]) -> None:
        """If all held-out rows are repeats they stay, since the run would else have no evaluation."""
        if self.plan is None or (entries := self.evaluated) is None:
            return
        self.repeats = entries[is_repeat]
        changes: dict[str, object] = {"repeated_rows": int(np.count_nonzero(self.repeats["piece"] == 0))}
        self.only_repeats = bool(is_repeat.all())
        if not self.only_repeats:
            self.evaluated = clean = entries[~is_repeat]
            changes |= {"held_out": count(clean), "eval_rows": len(np.unique(clean["content"]))}
            if self.source.eval_path is not None or not self.is_trained:
                changes["repeats"] = count(self.repeats)
            if self.eval_scan and self.is_sampled:  # A repeat that the sample missed is passed over when it comes by.
                keys = np.unique(clean["key"])[: holdout.MAX_STREAMED_ROWS]
                changes["held_out_keys"] = [f"{key:016x}" for key in keys.tolist()]
        self.plan = self.plan.model_copy(update=changes)

    @property
    def is_sampled(self) -> bool:
        """Whether rows will be trained that have not been seen."""
        return self.scan is not None and self.total_rows > self.scan.tally.rows_read

    def needed_length(self) -> int:
        """The tokens that its rows need to stay whole. Rows outside a sample may be longer than any in it."""
        if self.plan is None:
            return 0
        longest = max(scan.tally.longest_exchange for scan in (self.scan, self.eval_scan) if scan)
        return longest * (_UNSEEN_MARGIN if self.is_sampled else 1)

    def bounded(self, max_length: int) -> int:
        """The tokens of its longest example, now that `max_length` is known to bound the rows not seen."""
        if self.plan and self.is_sampled:
            self.plan = self.plan.model_copy(update={"longest": _longest_possible(max_length, self.plan.objective)})
        return self.plan.longest if self.plan else 0

    def _read(self, bench: Bench, recipe: Recipe, fates: NDArray[np.uint8] | None = None) -> Scan:
        files, self.plan = self.listing.files, None
        names = [file.name for file in files]
        self.scan = scan = Scan(bench.scratch / f"{self.index}", self.source.name, names, bench.samples)
        if self.streamed:
            self._read_sample(scan, bench, recipe)
        else:
            self._read_counted(scan, bench, recipe, fates)
        require_choices(self.source, self.index, scan.tally, files)
        _require_usable(scan, self.source)
        return scan

    def _read_counted(self, scan: Scan, bench: Bench, recipe: Recipe, fates: NDArray[np.uint8] | None) -> None:
        """For a `limit`, a source that would be streamed is read in a shuffled order, and only as far as needed."""
        source, reading, enough = recipe.source, Reading(self.listing.files, recipe.source), None
        if source.limit and self._is_large:
            reading = replace(reading, seed=self.seed, shuffle=choose_shuffle(self.listing.files, source)[0])
            enough = source.limit * (2 if source.dedupe else 1)
        if fates is not None:
            reading, enough = ChosenReading(**vars(reading), fates=fates), None
        _read_all(scan, reading, bench, recipe, enough)
        self.total_rows = scan.tally.rows_read

    def _read_sample(self, scan: Scan, bench: Bench, recipe: Recipe) -> None:
        files, asked = self.listing.files, self.source.holdout or 0
        sample = take_sample(files, self.source, 0)
        wanted = round(asked * sample.total_rows) if isinstance(asked, float) else asked
        if wanted > holdout.MAX_STREAMED_ROWS:
            raise UserError(
                f"holdout ({asked:g}) means about {wanted:,} rows, and a streamed source can hold out "
                f"{holdout.MAX_STREAMED_ROWS:,}. Give a number of rows, such as 500.",
                f"sources[{self.index}].holdout",
            )
        if 2 * wanted > len(sample.rows):  # twice, since some will be skipped or repeated
            sample = take_sample(files, self.source, 2 * wanted)
        for start in range(0, len(sample.rows), WINDOW_ROWS):
            scan.add(*bench.encoder.encode(sample.rows[start : start + WINDOW_ROWS], recipe))
            bench.on_progress(Progress(self.source.name, scan.tally.rows_read, scan.tally.rows_read / len(sample.rows)))
        self.total_rows, self.shuffle = sample.total_rows, sample.shuffle
        self.sample_warnings = sample.warnings

    def _rows_to_hold_out(self, scan: Scan, eval_tokens: float, labels: int, watched: bool, steers: bool) -> int:
        source, tally = self.source, scan.tally
        distinct = round(scan.distinct("content" if source.group_by else "key")[0] * self.total_rows / tally.rows_read)
        row_tokens = scan.counts.tokens / (scan.counts.examples if source.replay else tally.rows_kept)
        rows = holdout.rows_to_hold_out(source, distinct, eval_tokens / row_tokens, watched=watched, steers=steers)
        return max(rows, labels) if rows and source.holdout is None else rows

    def _read_evaluated(self, files: list[DataFile], bench: Bench, recipe: Recipe) -> Entries:
        self.eval_scan = Scan(bench.scratch / f"{self.index}-eval", self.source.name, [file.name for file in files], 0)
        # These rows may say that they belong to another split.
        source = recipe.source.model_copy(update={"ignore": [*recipe.source.ignore, "split"]})
        # They are masked as the trained rows are, but nothing is learned from them, so none is refused.
        choices = source.redact and RedactSpec(
            **dict.fromkeys(GRAVE, "keep") | source.redact.model_dump(exclude_none=True)
        )
        source = source.model_copy(update={"redact": choices})
        recipe = replace(recipe, source=source, screened=choices is not None)
        _read_all(self.eval_scan, Reading(files, source), bench, recipe)
        _require_usable(self.eval_scan, self.source)
        return self.eval_scan.entries()


def set_repeats_apart(sources: list[SourceSurvey], codec: Codec) -> None:
    """Each source's held-out rows are compared with the trained rows of all."""
    trained = [one.scan.trained() for one in sources if one.scan and one.is_trained]
    tables = [
        (one, scan.table(one.evaluated))
        for one in sources
        if (scan := one.eval_scan or one.scan) and one.evaluated is not None and len(one.evaluated)
    ]
    for (one, _), is_repeat in zip(tables, repeats([table for _, table in tables], trained, codec), strict=True):
        one.leave_out(is_repeat)


def _metrics(source: SourceSpec, scan: Scan, objective: str) -> list[str]:
    shapes = scan.tally.answer_shapes
    if source.metrics is None:
        mostly_answers = shapes.rows["all"] >= 0.9 * scan.tally.rows_kept
        return shapes.metrics() if mostly_answers and not source.replay and source.train_on != "all" else []
    if source.metrics and source.train_on == "all":
        raise UserError("metrics cannot be combined with `train_on: all`, which does not mark the answers. Remove one.")
    if source.metrics and objective == "sft" and not (shapes.rows["all"] or scan.tally.formats["tokens"]):
        raise UserError("metrics score answers, and the rows are plain text. Remove it, or set answer_markers.")
    return list(dict.fromkeys(source.metrics))


def _require_groups(scan: Scan, source: SourceSpec) -> None:
    if scan.tally.notes["no_group"] == scan.tally.rows_kept:
        unused = ", ".join(map(repr, scan.tally.unused))
        hint = f" The columns that are not trained are {unused}." * bool(unused)
        raise UserError(f"group_by names {source.group_by!r}, and no row has a value in such a column.{hint}")


def _held_out_keys(scan: Scan, rows: int, *, grouped: bool, labelled: bool, watched: bool) -> NDArray[np.uint64]:
    if not rows or not (grouped or labelled):
        return scan.distinct("key", rows)[1]
    table = scan.everything()
    keys = table.entries["key"][table.entries["piece"] == 0]
    if watched and rows >= scan.distinct("content" if grouped else "key")[0]:
        return np.unique(keys)
    labels = holdout.label_numbers(table) if labelled else np.zeros(len(keys), np.int32)
    if grouped and not watched:
        return holdout.whole_groups(keys, labels, rows)
    return holdout.from_every_label(keys, labels, rows) if not grouped else scan.distinct("key", rows)[1]


def _longest_possible(max_length: int, objective: str) -> int:
    return max_length * (2 if objective == "dpo" else 1)


def _good_share(scan: Scan, parts: Partition) -> float:
    bad = scan.tally.answers.bad.total() - scan.table(parts.held_out).bad_answers()
    return 1 - bad / max(parts.train.examples, 1)


def _read_all(scan: Scan, reading: Reading, bench: Bench, recipe: Recipe, enough: int | None = None) -> None:
    source, expected_rows = recipe.source, float(enough or 0)
    with closing(bench.stream(reading, bench.encoder, recipe)) as blocks:
        for block in blocks:
            scan.add(block.table, block.tally, block.kept)
            if enough and scan.tally.rows_kept >= enough:
                break
            if block.start.window > 0:  # long enough to be worth an estimate
                expected_rows = expected_rows or max(rough_row_count(list(reading.files), source), 1)
                bench.on_progress(
                    Progress(source.name, scan.tally.rows_read, min(scan.tally.rows_read / expected_rows, 0.99))
                )
    bench.on_progress(Progress(source.name, scan.tally.rows_read, 1.0))


def _require_usable(scan: Scan, source: SourceSpec) -> None:
    tally = scan.tally
    if not tally.rows_read:
        raise UserError(f"{', '.join(scan.file_names[:5])} holds no rows.")
    require_clear_meaning(source, tally, scan.file_names)
    tally.check_broken(source.max_broken, scan.file_names)
    if not tally.rows_kept:
        raise UserError(f"All {tally.rows_read:,} rows are skipped. {tally.commonest(tally.skipped, scan.file_names)}")
