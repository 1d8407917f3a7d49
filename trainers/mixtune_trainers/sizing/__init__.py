"""Internal: the `auto` compute settings, chosen from an estimate of each worker's memory."""
