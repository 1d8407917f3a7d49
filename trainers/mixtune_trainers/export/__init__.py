"""Internal: turning a checkpoint into a model that other tools load, and talking to the result."""
