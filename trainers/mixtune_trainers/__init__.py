"""Internal: the driver, the workers, and the model and step that they run."""
