"""Commissioning: calibration, installation checks, offline scoring and reports."""
