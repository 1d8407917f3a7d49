"""The spec of a job that goes on from another's model, and watches whether that job's task is kept."""

from typing import Any

from mixtune.spec import SourceSpec
from mixtune.spec.job import stored_spec
from mixtune_service.inputs import is_upload
from mixtune_service.store.records import JobRecord
from mixtune_service.store.store import Store

# Not what suits only the earlier data, such as the run's length, and not where its result went.
_CARRIED = ("seed", "tune", "compute", "checkpoints", "self_replay", "trackers")
_CARRIED_KEYS = {"train": ("max_length", "learning_rate"), "mix": ("unit", "forgetting_budget"), "eval": ("judge",)}


def further_settings(job: JobRecord, store: Store) -> tuple[dict[str, Any], list[str]]:
    """They lack only the new data. Also the names of the sources whose upload is gone."""
    spec, run, held_out = stored_spec(job.spec), store.places.run(job), _held_out(job, store)
    total = sum(one.weight or 0 for one in spec.sources) if all(one.weight is not None for one in spec.sources) else 1
    sources, gone = [], []
    for index, source in enumerate(spec.sources):
        given = source.model_dump(mode="json", exclude_unset=True)
        if source.synthesize:
            source = _as_written(source, f"job:{job.id}/synthesized/{run.synthesized_rows(index, source.name).name}")
            given = source.model_dump(mode="json", exclude_defaults=True)
        if not all(store.files.find(path) for path in (source.path, source.eval_path) if path and is_upload(path)):
            gone.append(source.name)
        elif source.replay:
            sources.append(given | ({"weight": round(source.weight / total, 4)} if source.weight else {}))
        else:
            watched = given | {"weight": 0} | held_out.get(source.name, {})
            sources.append({key: value for key, value in watched.items() if value is not None})
    settings: dict[str, Any] = {"name": f"{spec.name[:190]}, further"} if spec.name else {}
    settings |= {"model": f"job:{job.id}", "sources": sources}
    settings |= {section: job.spec[section] for section in _CARRIED if job.spec.get(section, {}) != {}}
    for section, keys in _CARRIED_KEYS.items():
        if kept := {key: value for key, value in job.spec.get(section, {}).items() if key in keys}:
            settings[section] = kept
    return settings, gone


def _as_written(source: SourceSpec, rows: str) -> SourceSpec:
    """Writing them again would take a GPU's time, and give other questions."""
    from mixtune_data.synthesis.written_rows import reading_settings

    of_the_files = {"synthesize": None, "split": "train", "subset": None, "revision": None}
    return reading_settings(source).model_copy(update={"path": rows, **of_the_files})


def _held_out(job: JobRecord, store: Store) -> dict[str, dict[str, Any]]:
    """For each source, the settings that evaluate it on rows which the job did not train."""
    from mixtune_data.store import is_prepared, load_plan, load_table

    run = store.places.run(job)
    settings: dict[str, dict[str, Any]] = {}
    for planned in load_plan(run).sources if is_prepared(run) else ():
        source = stored_spec(job.spec).sources[planned.index]
        if source.eval_path is not None or source.replay:
            continue
        if planned.eval_files:  # Its own validation split, which a source that is only watched would not look for.
            settings[source.name] = {"eval_path": source.path}
        elif planned.held_out.examples:
            # Questions are held out in an order that follows from the rows alone, so as many are the same ones.
            settings[source.name] = {"holdout": len(set(load_table(run, planned, "eval").entries["key"].tolist()))}
        else:  # It held nothing out, so only trained rows can show what is lost.
            settings[source.name] = {"holdout": None}
    return settings
