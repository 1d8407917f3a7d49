"""Internal: OpenAI's fine-tuning API, translated to and from mixtune's own jobs."""
