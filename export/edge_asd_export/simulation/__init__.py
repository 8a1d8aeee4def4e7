"""Acoustic simulation of a machine and noise sources at a close and a far microphone."""

from edge_asd_export.simulation.scenes import SceneSimulator

__all__ = ["SceneSimulator"]
