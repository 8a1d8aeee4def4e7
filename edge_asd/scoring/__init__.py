"""Scoring: converts the features of a window to its distance from normal."""
