"""Acoustic anomaly detection for factory machines."""

import os

# Read once, when ONNX Runtime is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
