"""Distillation of a model from unlabelled recordings: pseudo-labelling and discriminative training."""
