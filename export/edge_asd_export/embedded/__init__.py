"""The noise-aware network that ships in the wheel."""
