"""The budget's part of a checkpoint."""

from pydantic import BaseModel, ConfigDict, Field

from mixtune_trainers.budget.controller import Controls


class BudgetState(BaseModel):
    model_config = ConfigDict(frozen=True, validate_by_name=True, serialize_by_alias=True)

    base_losses: dict[str, list[float]]
    """The untouched model's summed loss on each steering example."""
    controls: Controls
    weight_changes: list[tuple[int, dict[str, float]]] = Field(default_factory=list, alias="orders")
    """The weights that were decided, each with its first step: the one in force, and those still to come."""
    past: float = 0
    """`Clock.past`."""
    next_probe: int = 1
    next_rows: dict[str, int] = Field(default_factory=dict)
