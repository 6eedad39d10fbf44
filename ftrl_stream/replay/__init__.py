"""Training on history: ranges, sweeps and epochs."""
