"""The long-running service: connects capture, scoring, the monitors, the publisher and commands."""
