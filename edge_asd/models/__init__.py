"""Models: convert 16 kHz audio to the features of each window."""
