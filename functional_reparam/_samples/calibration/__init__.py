"""Running calibration data through a module, and watching what its weights multiply."""
