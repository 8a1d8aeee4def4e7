"""Fits banks to reference recordings."""
