"""Internal: what a run learned and lost, as figures, as a sentence and as `report.html`."""
