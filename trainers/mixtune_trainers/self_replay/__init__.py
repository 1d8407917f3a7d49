"""Internal: holds the model to its own answers, on prompts that it writes itself."""
