"""Internal: OpenAI's fine-tuning and chat APIs, translated to and from mixtune's own jobs and models."""
