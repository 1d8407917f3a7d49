"""Internal: building the model that trains, from files that are read one tensor at a time."""
