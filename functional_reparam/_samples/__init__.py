"""Which entries of a tensor belong to which sample, for `rows=` and calibration."""
