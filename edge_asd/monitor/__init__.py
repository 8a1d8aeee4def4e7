"""Derives alarms, events and health from audio and scores. Uses no I/O, threads or clocks."""
