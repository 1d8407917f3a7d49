"""The real loop, engine, mixer and checkpoints on forked gloo ranks, without Ray. Seconds instead of a minute."""

from concurrent.futures import Future
from types import SimpleNamespace

from mixtune.errors import RunError
from mixtune.runs.checkpoints import read_manifest
from mixtune.runs.folder import RunFolder
from mixtune.runs.storage import Location
from mixtune_data.balance import balance
from mixtune_data.batch import RankBatch
from mixtune_data.batches import local_batches
from mixtune_data.prepare import load_held_out, prepare
from mixtune_trainers.checkpoints.shards import ShardReader
from mixtune_trainers.driver.checkpointer import Checkpointer
from mixtune_trainers.driver.defaults import with_defaults
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.training.group import Ranks
from mixtune_trainers.training.messages import Assignment, ShardSaved
from mixtune_trainers.training.trainer import Trainer
from tests.support.ranks import on_ranks


class _Link:
    """Keeps the reports, and gives the change to stop so that `stop_at` is the last step."""

    def __init__(self, stop_at):
        self.reports, self._stop_at, self._stop = [], stop_at, Future()

    def post(self, report, wait=False):
        self.reports.append(report)
        if getattr(report, "type", None) == "step" and report.step + 1 == self._stop_at:
            self._stop.set_result(True)

    def lookup(self, key):
        return SimpleNamespace(future=lambda: self._stop)


class LocalRun:
    def __init__(self, spec, output):
        self.folder = RunFolder(Location(output))
        self.plan = prepare(spec, self.folder, lambda news: None)
        held_out = [name for name, examples in load_held_out(self.folder).items() if examples]
        self.spec = with_defaults(self.plan.spec, self.plan.steps, held_out)
        self.folder.write_spec(self.spec)
        self.checkpointer = Checkpointer(self.folder, self.spec.checkpoints.keep, print)
        self.reports = []

    def train(self, layout, *, stop_at=None, prepare_engine=lambda engine: None, timeout=120):
        """Goes on from the latest checkpoint. `prepare_engine` runs on each rank, before the first step."""
        assignment = Assignment(self.spec, self.folder, layout, self.plan.steps, self.checkpointer.resume_point(), {})
        results = on_ranks(layout.workers, self._rank, assignment, stop_at, prepare_engine, timeout=timeout)
        reports = [report for rank_reports, _ in results for report in rank_reports]
        self.reports += reports
        for shard in sorted((r for r in reports if isinstance(r, ShardSaved)), key=lambda shard: shard.step):
            self.checkpointer.add(shard, layout.workers, lambda: None)
        if errors := [error for _, error in results if error]:
            assert len(errors) == layout.workers, "all ranks fail together"
            raise errors[0]
        return self

    def events(self, type):
        return [report for report in self.reports if getattr(report, "type", None) == type]

    def weights(self):
        """Of the latest checkpoint."""
        place = self.folder.checkpoint(self.checkpointer.latest.step)
        manifest = read_manifest(place)
        reader = ShardReader(place, manifest)
        return {name: reader.whole(name) for name in manifest.parameters}

    def _rank(self, assignment, stop_at, prepare_engine):
        layout, state, link = assignment.layout, assignment.state, _Link(stop_at)
        engine = Engine(self.spec, layout)
        if state.step:
            engine.restore(self.folder.checkpoint(state.step), read_manifest(self.folder.checkpoint(state.step)))
        prepare_engine(engine)
        loop = Trainer(assignment, engine, Ranks(), link)
        batches = (
            RankBatch(
                batch.info, balance(batch.examples, layout.data_ranks, layout.micro_batch_tokens)[engine.data_rank]
            )
            for batch in local_batches(self.plan, self.folder, state.position, loop.weight_changes)
        )
        try:
            loop.run(batches)
        except RunError as error:
            return link.reports, error
        return link.reports, None
