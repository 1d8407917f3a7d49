"""The driver's side of checkpoints: completing them, keeping the right ones, and finding one that is whole."""

import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from mixtune.errors import UserError
from mixtune.runs import checkpoints
from mixtune.runs.checkpoints import Manifest
from mixtune.runs.events import CheckpointEvent
from mixtune.runs.folder import RunFolder
from mixtune_trainers.training.messages import ShardSaved
from mixtune_trainers.training.state import TrainerState

Score = float | tuple[float, float]
"""Held-out loss, or under a forgetting budget a `TrainerState.standing`."""


def ranking(scores: Mapping[int, Score | None]) -> list[int]:
    """The steps that have a held-out loss, best first. Of equals the earlier wins."""
    return [step for _, step in sorted((score, step) for step, score in scores.items() if score is not None)]


def surplus(scores: Mapping[int, Score | None], keep: int | Literal["all"]) -> list[int]:
    """The steps to delete, so that the best and the newest `keep` others remain."""
    best = ranking(scores)[:1]
    return [] if keep == "all" else sorted(step for step in scores if step not in best)[:-keep]


def saved_states(folder: RunFolder) -> dict[int, TrainerState]:
    return {m.step: TrainerState.model_validate(m.loop) for m in checkpoints.list_checkpoints(folder)}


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
        return self._states[max(self._states)] if self._states else TrainerState()

    def resume_point(self) -> TrainerState:
        """The state of the newest whole checkpoint. What lies beyond it is deleted, since those steps are redone."""
        self._shards.clear()
        step = next(self._sound(sorted(self._states, reverse=True)), 0)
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
        best = ranking(self._scores) if select == "best" or self.latest.budget else []
        return self._states[next(self._sound([*best, *sorted(self._states, reverse=True)]))]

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
        checkpoints.write_manifest(self._folder, manifest)
        self._states[state.step] = state
        self._whole.add(state.step)
        self.last_save_seconds = max(shard.seconds for shard in shards)
        for step in surplus(self._scores, self._keep):
            self._delete(step)
        return CheckpointEvent(step=state.step, path=f"checkpoints/step-{state.step}", bytes=manifest.bytes)

    @property
    def _scores(self) -> dict[int, Score | None]:
        return {step: state.standing or state.score for step, state in self._states.items()}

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
