"""Internal: chat with a team's models, which run on the cluster as replicas."""
