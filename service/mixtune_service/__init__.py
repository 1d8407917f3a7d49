"""Internal: the job service. Routes write wishes into the database, and a reconciler makes Ray follow them."""
