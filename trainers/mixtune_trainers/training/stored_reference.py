"""The reference's log-probabilities, scored ahead of the run while the model is still the reference.

They rest in the run folder's `reference/`, in parts, so that a kill loses one part at most.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cache, partial

from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune_data.batch import Counts, Example
from mixtune_data.examples.table import ExampleTable
from mixtune_data.plan import DataPlan, SourcePlan
from mixtune_data.store import Part, examples_at, load_table
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Assignment
from mixtune_trainers.training.scoring import Scorer, branch_sums

PART_EXAMPLES = 2048


def score_ahead(assignment: Assignment, plan: DataPlan, scorer: Scorer, ranks: Ranks) -> None:
    """At step 0, scores what is missing. Then `scorer` knows all that is stored."""
    for file, examples_of in _parts(assignment.folder, plan, assignment.model_fingerprint):
        if all(ranks.gather(file.exists())):
            scorer.known.update((digest, tuple(sums)) for digest, *sums in json.loads(file.read_bytes()))
        elif assignment.state.step == 0:
            examples = examples_of()
            sums = branch_sums(examples, scorer.log_probs(examples))
            scores = {example.digest: own for example, own in zip(examples, sums, strict=True)}
            scorer.known.update(scores)
            if ranks.rank == 0:
                file.write_bytes(json.dumps([[digest, *own] for digest, own in scores.items()]).encode())


def _parts(folder: RunFolder, plan: DataPlan, model: str) -> Iterator[tuple[Location, Callable[[], list[Example]]]]:
    """Named for all that decides them, so that what an abandoned start has left is never taken."""
    experts = plan.spec.tune.quantize == "4bit" and folder.read_spec().tune.quantize_experts
    for source in (source for source in plan.sources if source.objective != "sft"):
        parts: dict[Part, Counts] = {"eval": source.held_out, "train": source.train}
        for part, counts in parts.items():
            facts = (model, plan.fingerprint, plan.spec.seed, plan.spec.tune.quantize, source.name, part, counts)
            key = hashlib.sha256((repr(facts) + "experts" * experts).encode()).hexdigest()[:16]
            table = cache(partial(load_table, folder, source, part))
            for first in range(0, counts.examples, PART_EXAMPLES):
                file = folder.location / "reference" / f"{key}-{first}.json"
                yield file, partial(_examples, table, source, part, first)


def _examples(table: Callable[[], ExampleTable], source: SourcePlan, part: Part, first: int) -> list[Example]:
    return examples_at(table(), source, part, range(first, min(first + PART_EXAMPLES, len(table()))))
