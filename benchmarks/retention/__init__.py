"""What a chat model keeps of its other answers, with self-replay and without, and beside TRL."""
