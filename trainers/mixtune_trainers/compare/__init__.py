"""Models side by side: on a user's rows, and on public benchmarks."""
