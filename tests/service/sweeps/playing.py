"""Plays the drivers of a sweep's runs, with held-out losses that the test chooses."""

import json

import numpy as np

from mixtune.runs.events import EvalEvent, SourceEval, StatusEvent
from mixtune.runs.summary import BudgetSummary, SourceSummary, Summary
from mixtune_service.run_events import catch_up
from tests.service.site import step

ROWS = np.linspace(10, 30, 40)


def started(site, count, **settings):
    """The ids of a sweep's runs, all training."""
    rates = [float(f"{n + 1}e-5") for n in range(count)]
    sweep = {"train.learning_rate": rates, **settings.pop("sweep", {})}
    first = site.start(sweep=sweep, **settings)
    ids = [job.id for job in site.store.jobs.of_sweep(site.job(first).sweep)]
    for job_id in ids:
        site.write(job_id, StatusEvent(status="running", step=0, total_steps=10, workers=1))
        evaluate(site, job_id, 0, 0)
        site.reconcile()
    return ids


def evaluate(site, job_id, at, change, forgot=0.0, noise=0.0):
    """`noise` moves single rows, and not their sum."""
    rows = ROWS * (1 + change) + noise * np.linspace(-2, 2, len(ROWS))
    site.run(job_id).row_losses(at).write_bytes(json.dumps({"client": rows.tolist()}).encode())
    losses = {"client": 2 * (1 + change), "general": 3 * (1 + forgot)}
    sources = {name: SourceEval(loss=loss, loss_tokens=400) for name, loss in losses.items()}
    site.write(job_id, *[step(at)] * bool(at), EvalEvent(step=at, sources=sources))
    catch_up(site.job(job_id), site.store)


def finish(site, job_id, change, forgot=0.0, noise=0.0, metrics=None):
    evaluate(site, job_id, 10, change, forgot, noise)
    figures = {"requested_share": 1, "realized_share": 1, "passes": 1, "skipped": {}, "metrics": metrics or {}}
    source = SourceSummary(**figures, eval_loss_before=2, eval_loss_after=2 * (1 + change))
    held = forgot <= 0.02
    budget = BudgetSummary(
        limit=0.02, held=held, beyond_noise=held, checkpoint_inside=held, source="general", rise=forgot
    )
    summary = Summary(status="succeeded", stop_reason="steps", steps=10, selected_step=10, sources={"client": source})
    site.run(job_id).write_summary(summary.model_copy(update={"forgetting_budget": budget}))
    site.end(job_id, "SUCCEEDED", 0)
