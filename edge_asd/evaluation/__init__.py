"""Evaluation of detection accuracy on labelled clips."""
