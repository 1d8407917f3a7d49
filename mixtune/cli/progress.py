"""Shows a run's events on stderr: a live bar on a terminal, plain lines in a log."""

import time
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from mixtune.runs.events import CheckpointEvent, EvalEvent, Event, MixEvent, NoticeEvent, StatusEvent, StepEvent
from mixtune.spec.metrics import TITLES, shown
from mixtune.terminal import printable

_LINE_SECONDS = 5.0


class ProgressDisplay:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = Progress(
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=None)
        self._total_steps: int | None = None
        self._steered = False
        self._last_line = -_LINE_SECONDS

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, event: Event) -> None:
        match event:
            case StepEvent():
                self.activity(self._step_line(event), always=event.progress >= 1)
                self._bar.update(self._task, total=1, completed=event.progress)
            case StatusEvent():
                self._total_steps = event.total_steps or self._total_steps
                self._bar.update(self._task, description=event.status)
                self.say(_status_line(event), "red" if event.status == "failed" else "")
            case EvalEvent():
                losses = ", ".join(
                    f"{name} {_number(source.loss)}{_metrics(source.metrics)}" for name, source in event.sources.items()
                )
                drift = "" if event.drift is None else f"; drift {event.drift:.0%}"
                self.say(f"Held-out loss at step {event.step}: {losses or 'no rows'}{drift}", "cyan")
            case CheckpointEvent():
                self.say(f"Saved step {event.step}.", "dim")
            case MixEvent() if event.measured_step:
                self._steered = True
                self.say(event.reason, "dim")
            case MixEvent() if len(event.weights) > 1:
                shares = ", ".join(f"{name} {weight:.1%}" for name, weight in event.weights.items())
                self.say(f"Mix from step {event.step}: {shares}. {event.reason}")
            case NoticeEvent():
                warning = event.level == "warning"
                self.say("Warning: " * warning + event.message, "yellow" * warning)

    def say(self, line: str, style: str = "") -> None:
        self._bar.console.print(
            printable(line), style=style, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def activity(self, line: str, *, always: bool = False) -> None:
        """What is going on now. A log gets a line of it every few seconds."""
        self._bar.update(self._task, description=printable(line))
        if self._bar.disable and (always or time.monotonic() - self._last_line >= _LINE_SECONDS):
            self._last_line = time.monotonic()
            self.say(line)

    def _step_line(self, event: StepEvent) -> str:
        if self._steered and event.progress:  # A budget that moves the mix moves the end of an epoch.
            self._total_steps = round(event.step / event.progress)
        total = event.step if event.progress >= 1 else max(self._total_steps or 0, event.step + 1)
        parts = [
            f"step {event.step}/{total}",
            f"loss {_number(event.loss)}",
            f"{event.tokens / max(event.seconds, 1e-9):,.0f} tokens/s",
        ]
        if event.eta_seconds:
            parts.append(f"{timedelta(seconds=round(event.eta_seconds))} left")
        return "  ".join(parts)


def _status_line(event: StatusEvent) -> str:
    if event.status == "running" and event.step is None and event.reason:
        return event.reason
    if event.status == "running":
        return f"Training from step {event.step}." if event.step else "Training."
    return f"{event.status.capitalize()}: {event.reason}" if event.reason else f"{event.status.capitalize()}."


def _metrics(metrics: dict[str, float | None]) -> str:
    words = [
        f"{TITLES.get(name, name.replace('_', ' '))} {shown(name, value)}"
        for name, value in metrics.items()
        if "logp" not in name
    ]
    return f" ({', '.join(words)})" if words else ""


def _number(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"
