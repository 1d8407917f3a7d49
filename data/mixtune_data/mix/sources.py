"""A source as an endless sequence of examples, which can be taken up again from a cursor."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Protocol

import numpy as np

from mixtune.errors import UserError
from mixtune_data.batch import Example
from mixtune_data.examples.table import ExampleTable
from mixtune_data.examples.tally import Tally
from mixtune_data.mix.position import Cursor
from mixtune_data.order import permutation
from mixtune_data.plan import SourcePlan, blaming
from mixtune_data.rows.windows import WindowStart
from mixtune_data.streams import Block, Blocks

_ROWS_BEFORE_JUDGING = 1000
_READ_AHEAD = 64


class Source(Protocol):
    def peek(self) -> Example: ...

    def advance(self) -> None:
        """Past the example that `peek` gave."""

    def cursor(self) -> Cursor: ...

    def passes(self) -> float: ...

    def skipped(self) -> dict[str, int]: ...

    def close(self) -> None: ...


class CountedSource:
    """Stored examples, in a new permutation on each pass."""

    def __init__(self, plan: SourcePlan, load: Callable[[], ExampleTable], seed: int | None, cursor: Cursor) -> None:
        self._plan, self._load, self._seed = plan, load, seed
        self._names = plan.file_names
        self._taken = cursor.passes * plan.train.examples + cursor.example
        self._table: ExampleTable | None = None
        self._order = (-1, np.arange(0))
        self._ahead: deque[Example] = deque()

    def peek(self) -> Example:
        if not self._ahead:
            self._table = self._table or self._load()
            passes, index = divmod(self._taken, size := len(self._table))
            if self._seed is not None and self._order[0] != passes:
                self._order = (passes, permutation(size, self._seed, self._plan.name, passes))
            order = range(size) if self._seed is None else self._order[1]
            self._ahead += self._table.examples(order[index : index + _READ_AHEAD], self._plan.name, self._names)
        return self._ahead[0]

    def advance(self) -> None:
        self._taken += 1
        self._ahead.popleft()

    def cursor(self) -> Cursor:
        passes, example = divmod(self._taken, self._plan.train.examples or 1)
        return Cursor(passes=passes, example=example)

    def passes(self) -> float:
        return self._taken / (self._plan.train.examples or 1)

    def skipped(self) -> dict[str, int]:
        return self._plan.skipped

    def close(self) -> None:
        self._table = None


class StreamedSource:
    """Examples that are read and tokenised as they are needed. A window is shuffled, for the pieces of its rows."""

    def __init__(
        self,
        plan: SourcePlan,
        read: Callable[[WindowStart], Blocks],
        seed: int | None,
        max_broken: float,
        cursor: Cursor,
    ) -> None:
        self._plan, self._read, self._seed, self._max_broken = plan, read, seed, max_broken
        self._names = plan.file_names
        self._held_out = np.array([int(key, 16) for key in plan.held_out_keys], np.uint64)
        self._start, self._in_window, self._in_pass = cursor.window, cursor.in_window, cursor.example
        self._before = Tally(rows_read=cursor.rows_read, skipped=Counter(cursor.skipped))
        """The first pass, up to the current window."""
        self._blocks: Blocks | None = None
        self._block: Block | None = None
        self._order = np.arange(0)
        self._ahead: deque[Example] = deque()

    def peek(self) -> Example:
        while not self._ahead:
            if self._block is not None and self._in_window < len(self._order):
                rows = self._order[self._in_window : self._in_window + _READ_AHEAD]
                self._ahead += self._block.table.examples(rows, self._plan.name, self._names)
            else:
                with blaming(self._plan.name, self._plan.index):
                    self._next_window()
        return self._ahead[0]

    def advance(self) -> None:
        """Looks ahead, since only the next example shows whether this one ended a pass."""
        self._in_window, self._in_pass = self._in_window + 1, self._in_pass + 1
        self._ahead.popleft()
        self.peek()

    def _next_window(self) -> None:
        if self._block is not None:
            self._leave(self._block)
        self._blocks = self._blocks or self._read(self._start)
        self._block = block = next(self._blocks, None)
        if block is None:
            if self._in_pass == 0:
                raise UserError("No row is left to train: all are skipped or held out.")
            self._blocks, self._start, self._in_pass = None, WindowStart(self._start.passes + 1), 0
            return
        self._start = start = block.start
        self._order = np.flatnonzero(~np.isin(block.table.entries["key"], self._held_out))
        if self._seed is not None:
            self._order = self._order[
                permutation(len(self._order), self._seed, self._plan.name, start.passes, start.window)
            ]

    def _leave(self, block: Block) -> None:
        self._in_window = 0
        if block.start.passes == 0:
            self._before.add(block.tally)
            if self._before.rows_read >= _ROWS_BEFORE_JUDGING:
                self._before.check_broken(self._max_broken, self._names)

    def cursor(self) -> Cursor:
        return Cursor(
            passes=self._start.passes,
            example=self._in_pass,
            window=self._start,
            in_window=self._in_window,
            rows_read=self._before.rows_read,
            skipped=dict(self._before.skipped),
        )

    def passes(self) -> float:
        """The size is an estimate, so only the cursor completes a pass."""
        size = self._plan.train.examples
        return self._start.passes + self._in_pass / max(size, self._in_pass + 1)

    def skipped(self) -> dict[str, int]:
        in_first_pass = self._block is not None and self._start.passes == 0
        return dict(self._before.skipped + (self._block.tally.skipped if self._block and in_first_pass else Counter()))

    def close(self) -> None:
        if self._blocks is not None:
            self._blocks.close()
