"""`mixtune train` in this process, with workers forked from it instead of started by Ray. Seconds, not a minute."""

import multiprocessing
import queue
import signal
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from unittest import mock

import torch.distributed as dist

from mixtune.runs.checkpoints import read_manifest
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune_data.store import load_plan
from mixtune_data.streams import local_stream
from mixtune_trainers.checkpoints.shards import ShardReader
from mixtune_trainers.driver import run
from mixtune_trainers.driver.checkpointer import Checkpointer
from mixtune_trainers.driver.signals import Signals
from mixtune_trainers.sizing.devices import local_devices
from mixtune_trainers.training.answering import Answering
from mixtune_trainers.training.messenger import Messenger
from mixtune_trainers.training.trainer import Trainer
from tests.support.ranks import forked
from tests.support.runs import RunRecord


class ForkedWorkers:
    """Both ends: `Workers` for the driver, and the `Channel` of each rank."""

    def __init__(self, assignment, work):
        self._messages, self._stop = multiprocessing.Queue(), multiprocessing.RawValue("b", False)
        self._stack = ExitStack()
        self._ranks, self._results = self._stack.enter_context(forked(assignment.layout.workers, lambda: work(self)))

    def post(self, message, wait=False):
        self._messages.put(message)

    def stop_requested(self):
        return bool(self._stop.value)

    def receive(self, seconds):
        messages = []
        with suppress(queue.Empty):
            messages.append(self._messages.get(timeout=min(seconds, 0.02)))
            while True:
                messages.append(self._messages.get_nowait())
        return messages

    def is_alive(self):
        return any(rank.is_alive() for rank in self._ranks)

    def error(self):
        return "A rank died." if any(rank.exitcode for rank in self._ranks) else None

    def reason_to_move(self, nodes, seconds_to_save, may_grow):
        return None

    def request_stop(self):
        self._stop.value = True

    def flush(self):
        self._messages.close()
        self._messages.join_thread()

    def close(self):
        self._stack.close()


class ForkedLauncher:
    stream = staticmethod(local_stream)

    def __init__(self, workers, work):
        self._workers, self._work = workers, work

    def connect(self):
        return self

    def serving(self, folder, warn):
        return nullcontext()

    def wait(self, on_wait):
        return self._workers

    def devices(self, workers):
        return local_devices("cpu")

    def launch(self, assignment, plan):
        return ForkedWorkers(assignment, lambda channel: self._work(assignment, channel))


class LocalRun(RunRecord):
    def __init__(self, spec, output):
        self.given, self.folder = spec, RunFolder(Location(output))

    def train(
        self,
        layout=None,
        *,
        stop_at=None,
        prepare=lambda trainer: None,
        deliver=False,
        answers=False,
        resume="auto",
        on_news=print,
    ):
        """Goes on from the latest checkpoint, under `layout` if there is one. `prepare` runs on each rank.

        `stop_at` is the step in which a SIGTERM arrives. Without `deliver`, no model or report is made,
        and nothing is generated unless `answers` is set.
        """

        def work(assignment, channel):
            try:
                with Messenger(channel, dist.get_rank()) as messenger:
                    trainer = Trainer(assignment, messenger)
                    prepare(trainer)
                    if stop_at:
                        channel.stop_requested = lambda: trainer.state.step + 1 == stop_at
                    trainer.run()
            finally:
                channel.flush()

        def show(event):
            if (event.type, getattr(event, "step", None)) == ("step", stop_at):
                signals.received = signal.SIGTERM

        def choose(self, plan, launcher, model, state, own=run.Run._layout):
            return replace(layout, reference=own(self, plan, launcher, model, state).reference)

        launcher = ForkedLauncher(layout.workers if layout else self.given.compute.max_workers, work)
        watchers = run.Watchers(show, lambda events: None, on_news, print)
        with ExitStack() as stack:
            signals = stack.enter_context(own_signals())
            if layout:
                stack.enter_context(mock.patch.object(run.Run, "_layout", choose))
            if not (deliver or answers):
                stack.enter_context(mock.patch.object(Answering, "_questions", []))
                stack.enter_context(mock.patch.object(run.Run, "_complete_answers"))
            if not deliver:
                stack.enter_context(mock.patch("mixtune_trainers.driver.deliver.deliver", lambda *given: given[3]))
            stack.enter_context(suppress(*[KeyboardInterrupt] * bool(stop_at)))
            run.train(self.given, self.folder, resume, watchers, signals, lambda _: nullcontext(launcher.connect))
        return self

    @property
    def spec(self):
        return self.folder.read_spec()

    @property
    def plan(self):
        return load_plan(self.folder)

    @property
    def checkpointer(self):
        return Checkpointer(self.folder, "all", print)

    def weights(self, step=None):
        """Of the latest checkpoint, unless another is named."""
        place = self.folder.checkpoint(step or self.checkpointer.latest.step)
        manifest = read_manifest(place)
        reader = ShardReader(place, manifest)
        return {name: reader.whole(name) for name in manifest.parameters}


@contextmanager
def own_signals():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield Signals()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
