"""Internal: `mixtune doctor`. `probes` and `survey` gather facts, `verdicts` judges them, and `examine` leads."""
