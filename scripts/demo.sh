#!/bin/sh
# Installs edge-asd into .venv, and runs the demo.
set -eu
"$(dirname "$0")/install.sh"
exec "$(dirname "$0")/../.venv/bin/edge-asd" demo "$@"
