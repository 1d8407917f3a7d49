"""Which of the scored rows a run has trained on."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mixtune.runs.folder import RunFolder
from mixtune.spec import SourceSpec
from mixtune_data.examples.encoder import Recipe
from mixtune_data.mix.schedule import watched_sources
from mixtune_data.plan import DataPlan
from mixtune_data.rows.windows import RawRow
from mixtune_data.store import load_encoder, load_table
from mixtune_data.survey.repeats import repeats
from mixtune_trainers.compare.rows import Item


def trained_on(run: RunFolder, plan: DataPlan, items: Sequence[Item], source: SourceSpec) -> NDArray[np.bool_]:
    """By the rule that guards the run's own held-out rows. Of a streamed source, a run keeps no rows to compare."""
    watched, encoder = watched_sources(plan.spec), load_encoder(plan, run)
    stored = [one for one in plan.sources if not one.streamed and one.train.examples and one.name not in watched]
    length = plan.spec.train.max_length or plan.longest
    source = source.model_copy(update={"ignore": [*source.ignore, "split"]})
    rows = [RawRow(0, line, item.values) for line, item in enumerate(items, 1)]
    table = encoder.encode(rows, Recipe(source, length, length)).table
    found = np.zeros(len(items), bool)
    if len(table):
        (is_repeat,) = repeats([table], [load_table(run, one, "train") for one in stored], encoder.codec)
        found[table.entries["line"][is_repeat] - 1] = True
    return found
