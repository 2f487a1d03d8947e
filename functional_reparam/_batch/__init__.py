"""Which entries of a tensor belong to which sample, and what `rows=` and calibration do with that."""
