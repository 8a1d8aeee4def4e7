"""Persistent state: banks and their reference audio, the history database and evidence clips."""
