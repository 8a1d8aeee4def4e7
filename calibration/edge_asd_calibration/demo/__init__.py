"""The demo: a simulated machine, scored by the production pipeline."""
