"""Internal: the chat replicas that answer `/v1/chat/completions`. Each is a Ray job, which runs this package."""
