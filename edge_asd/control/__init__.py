"""Command requests, their dispatch, and the control socket. The command line and MQTT share them."""
