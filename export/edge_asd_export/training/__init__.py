"""Training infrastructure shared by all models."""
