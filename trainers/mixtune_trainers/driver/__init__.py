"""`mixtune train`: prepares a run, keeps workers on it until it ends, and delivers the model."""
