"""Scores of generated answers. Text goes in and figures come out; nothing here imports torch."""
