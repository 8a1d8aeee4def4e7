"""Subcommands of `edge-asd-export`. They defer importing torch, so their `--help` works without it."""
