"""What a run will have to compute, and how fast finished runs were."""
