"""Does one run with a forgetting budget match the best of a grid of fixed runs?

    python -m benchmarks.forgetting DATA [--only maths] [--chart docs/forgetting.svg]

DATA holds gsm8k_train.jsonl, glaive_toolcall_en_demo.json, c4_sample.jsonl and c4_demo.jsonl. Each run's events are
kept in --cache, and a run that is there is not repeated: after a change to the controller, delete the budget runs'.
"""

import argparse
import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.forgetting_runs import CLIENTS, Trial, train
from mixtune.runs.events import EVENT, EvalEvent, Event, MixEvent, StepEvent
from mixtune.runs.storage import Location
from mixtune_trainers.report.rows import change_interval
from mixtune_trainers.report.svg import COLOURS, Dot, Series, chart
from mixtune_trainers.training.messages import Evaluated

BUDGET, RATES, SHARES, FIRST_SHARE = 0.01, (1e-4, 3e-4), (0.05, 0.25), 0.1
GENTLE = Trial("maths", 1e-5, 0.25, BUDGET, tokens=3000)


@dataclass(frozen=True)
class Result:
    trial: Trial
    events: list[Event]
    rows: list[dict[str, list[float]]]
    """Each held-out row's loss, before and after."""

    def losses(self, source: str) -> tuple[float, float]:
        before, after = (event.sources[source].loss for event in self.events if isinstance(event, EvalEvent))
        return before or math.nan, after or math.nan

    def change(self, source: str) -> float:
        before, after = self.losses(source)
        return after / before - 1

    @property
    def replay(self) -> float:
        steps = [event for event in self.events if isinstance(event, StepEvent)]
        replayed = sum(step.sources["web"].loss_tokens for step in steps if "web" in step.sources)
        return replayed / sum(step.loss_tokens for step in steps)

    @property
    def decisions(self) -> list[MixEvent]:
        return [event for event in self.events if isinstance(event, MixEvent) and event.measured_step]


def result_of(trial: Trial, data: Path, cache: Path) -> Result:
    file = Location(cache / f"{trial.name}.json")
    if not file.exists():
        started = time.process_time()
        reports = train(trial, data)
        stored = {
            "events": [report.model_dump(mode="json") for report in reports if hasattr(report, "seq")],
            "rows": [
                {name: [one["loss"] for one in own] for name, own in report.values.items()}
                for report in reports
                if isinstance(report, Evaluated)
            ],
            "cpu_seconds": time.process_time() - started,
        }
        file.write_bytes(json.dumps(stored).encode())
    stored = json.loads(file.read_bytes())
    return Result(trial, [EVENT.validate_python(event) for event in stored["events"]], stored["rows"])


def print_table(grid: Sequence[Result], steered: Result) -> None:
    assert all(result.rows[0] == steered.rows[0] for result in grid), "the runs are not judged on the same rows"
    print("\n| Client data | Peak rate | Replay | Client loss | Loss on unseen C4 (95%) |\n|---|---|---|---|---|")
    for result in (*grid, steered):
        trial, (before, after) = result.trial, result.losses("client")
        low, high = change_interval(*(rows["web"] for rows in result.rows)) or (0, 0)
        replay = f"steered, {result.replay:.2f} in all" if trial.budget else f"{trial.replay:g}"
        rise = f"{result.change('web'):+.2%} ({low:+.2%} to {high:+.2%})"
        print(f"| {trial.client} ({before:.3f} before) | {trial.rate:g} | {replay} | {after:.3f} | {rise} |")
    print(f"\nThe budget {'held' if steered.change('web') <= BUDGET else 'was missed'}.")
    if inside := [result.change("client") for result in grid if result.change("web") <= BUDGET]:
        print(f"It gained {steered.change('client') / min(inside):.1%} of what the best fixed run inside it gained.")
    else:
        print("No fixed run is inside it.")
    print_decisions(steered)


def print_decisions(result: Result) -> None:
    for decision in result.decisions:
        print(f"  {decision.reason}")


def series_of(grid: Sequence[Result], steered: Result, colour: str) -> Series:
    points = [Dot(result.change("web"), -result.change("client")) for result in grid]
    points.append(Dot(steered.change("web"), -steered.change("client"), ringed=True))
    return Series(f"{steered.trial.client}: fixed runs, and ringed the budget", colour, points, line=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("out/forgetting"))
    parser.add_argument("--only", choices=[*CLIENTS, "gentle"], action="append")
    parser.add_argument("--chart", type=Path, help="where to write the SVG")
    arguments = parser.parse_args()
    data, cache, chosen = arguments.data, arguments.cache, arguments.only or [*CLIENTS, "gentle"]

    series = []
    for client, colour in zip((client for client in CLIENTS if client in chosen), COLOURS, strict=False):
        grid = [result_of(Trial(client, rate, share), data, cache) for rate in RATES for share in SHARES]
        steered = result_of(Trial(client, max(RATES), FIRST_SHARE, BUDGET), data, cache)
        print_table(grid, steered)
        series.append(series_of(grid, steered, colour))
    if "gentle" in chosen:
        gentle = result_of(GENTLE, data, cache)
        print(
            f"\nA gentle run at {GENTLE.rate:g}: client {gentle.change('client'):+.2%}, C4 {gentle.change('web'):+.2%}"
        )
        print_decisions(gentle)
    if arguments.chart:
        titles = ("Forgotten: rise of loss on unseen C4", "Learned: fall of held-out client loss")
        arguments.chart.write_text(chart(series, *titles, budget=BUDGET) + "\n")


if __name__ == "__main__":
    main()
