"""Internal: the job service. Routes record each job's desired state, and a reconciler makes Ray follow it."""
