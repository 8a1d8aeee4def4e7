"""The web console: a separate process that reads the state directory and sends commands to the daemon."""
