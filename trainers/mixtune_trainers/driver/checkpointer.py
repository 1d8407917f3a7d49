"""The driver's side of checkpoints: completing them, keeping the right ones, and finding one that is whole."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from mixtune.errors import UserError
from mixtune.runs import checkpoints
from mixtune.runs.checkpoints import Manifest
from mixtune.runs.events import CheckpointEvent
from mixtune.runs.folder import RunFolder
from mixtune_trainers.training.messages import ShardSaved
from mixtune_trainers.training.selection import States, candidates, ranking, saved_states, trained_steps
from mixtune_trainers.training.state import TrainerState


def surplus(states: States, keep: int | Literal["all"]) -> list[int]:
    """The steps to delete, so that the best and the newest `keep` others remain, and one that was scaled back."""
    best = [*ranking(states)[:1], *(state.scaled_back.step for state in states.values() if state.scaled_back)]
    return [] if keep == "all" else sorted(step for step in states if step not in best)[:-keep]


class Checkpointer:
    def __init__(self, folder: RunFolder, keep: int | Literal["all"], warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._keep = keep
        self._warn = warn
        self._states = saved_states(folder)
        self._whole: set[int] = set()
        self._shards: dict[int, list[ShardSaved]] = {}
        self.last_save_seconds = 0.0

    @property
    def latest(self) -> TrainerState:
        return next((self._states[step] for step in trained_steps(self._states)), TrainerState())

    @property
    def last_saved_step(self) -> int:
        return max(self._states, default=0)

    def resume_point(self) -> TrainerState:
        """The state of the newest whole checkpoint. What lies beyond it is deleted, since those steps are redone."""
        self._shards.clear()
        step = next(self._sound(trained_steps(self._states)), 0)
        if self._states and not step:
            raise UserError(
                f"No checkpoint in {self._folder.checkpoints} is whole. Restore one from a copy, "
                "or delete that folder to train from the start."
            )
        for later in checkpoints.checkpoint_steps(self._folder):
            if later not in self._states:
                self._warn(f"The checkpoint of step {later} was never completed, so it is not used.")
            if later > step or later not in self._states:
                self._delete(later)
        return self.latest

    def selected(self, select: str | None) -> TrainerState:
        """The checkpoint to deliver."""
        return self._states[next(self._sound(candidates(self._states, select)))]

    def add(self, shard: ShardSaved, workers: int, before_commit: Callable[[], None]) -> CheckpointEvent | None:
        """Takes one rank's part. With the last one the manifest is written, and only then is an older one deleted."""
        shards = self._shards.setdefault(shard.step, [])
        shards.append(shard)
        if len(shards) < workers:
            return None
        del self._shards[shard.step]
        state = next(shard.state for shard in shards if shard.state)
        manifest = checkpoints.merge_records(state.step, [shard.record for shard in shards])
        manifest.time, manifest.eval_losses, manifest.loop = time.time(), state.losses, state.model_dump(mode="json")
        before_commit()
        self._folder.answers(state.step).delete()  # Of an earlier checkpoint of this step.
        checkpoints.write_manifest(self._folder, manifest)
        self._states[state.step] = state
        self._whole.add(state.step)
        self.last_save_seconds = max(shard.seconds for shard in shards)
        for step in surplus(self._states, self._keep):
            self._delete(step)
        return CheckpointEvent(step=state.step, path=f"checkpoints/step-{state.step}", bytes=manifest.bytes)

    def _sound(self, steps: list[int]) -> Iterator[int]:
        for step in steps:
            manifest = checkpoints.read_manifest(self._folder.checkpoint(step))
            if damage := self._damage(manifest) if manifest else "its manifest is missing":
                self._warn(f"The checkpoint of step {step} is damaged ({damage}), so it is not used.")
            else:
                self._whole.add(step)
                yield step

    def _damage(self, manifest: Manifest) -> str | None:
        """Files are read for their checksums once; those that this driver saw written are only measured."""
        place, checksum = self._folder.checkpoint(manifest.step), manifest.step not in self._whole

        def check(name: str) -> str | None:
            return checkpoints.file_damage(place / name, manifest.files[name], checksum=checksum)

        with ThreadPoolExecutor(16) as pool:
            return next(filter(None, pool.map(check, manifest.files)), None)

    def _delete(self, step: int) -> None:
        checkpoints.delete_checkpoint(self._folder, step)
        self._states.pop(step, None)
        self._whole.discard(step)
