"""Outputs to plant systems: JSON over MQTT, Sparkplug B, Home Assistant discovery and Prometheus."""
