"""Pretrained audio encoders, and the layers that can be trained on top of them."""
