"""Internal: holds a run to `mix.forgetting_budget`."""
