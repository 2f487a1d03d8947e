"""Compression with calibration data, and storage that is packed or sparse."""

__all__: list[str] = []
