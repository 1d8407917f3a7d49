"""Writes this rank's part of a checkpoint behind training, one at a time."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from mixtune.runs.folder import RunFolder
from mixtune_trainers.checkpoints.shards import Shard, write_shard
from mixtune_trainers.engine.engine import Engine
from mixtune_trainers.training.messages import ShardSaved
from mixtune_trainers.training.messenger import Messenger
from mixtune_trainers.training.state import TrainerState


class Saver:
    def __init__(self, folder: RunFolder, messenger: Messenger) -> None:
        self._folder = folder
        self._messenger = messenger
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None
        self.last_save = time.monotonic()

    def save(self, engine: Engine, state: TrainerState, *, behind: bool) -> None:
        """With `behind`, returns once the state is copied. Memory holds one copy at most: the last write ends first."""
        self.finish()
        self.last_save = time.monotonic()
        self._writing = self._thread.submit(self._write, engine.snapshot(), state, self.last_save)
        if not behind:
            self.finish()

    def check(self) -> None:
        """Raises if the write in the background has failed."""
        if self._writing and self._writing.done():
            self._writing.result()

    def finish(self) -> None:
        if self._writing:
            with self._messenger.metered():
                self._writing.result()

    def _write(self, shard: Shard, state: TrainerState, started: float) -> None:
        record = write_shard(shard, self._folder.checkpoint(state.step))
        saved = ShardSaved(state.step, record, None if self._messenger.rank else state, time.monotonic() - started)
        self._messenger.channel.post(saved, wait=True)
