#!/bin/sh
# Installs what the tests need, and runs them. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
scripts/install.sh dev
unset PYTHONDONTWRITEBYTECODE # The tests start hundreds of processes, and each would compile the libraries.
export PATH="$PWD/.venv/bin:$PATH" OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
exec pytest --quiet -rs --numprocesses 3 --dist worksteal "$@"
