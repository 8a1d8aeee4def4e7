"""Audio input. Its output is float32 (samples, channels) at RATE_HZ; channel 0 is the close microphone."""

RATE_HZ = 16_000
