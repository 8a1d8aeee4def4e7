#!/bin/sh
# Resolves the runtime's dependencies for JetPack 6 (aarch64, Python 3.10, glibc 2.35) on any computer, and
# fails if one has no wheel. It needs uv, because pip evaluates environment markers for its own platform.
#
#   scripts/resolve_jetson.sh           prints the versions
#   scripts/resolve_jetson.sh WHEELS    also fills WHEELS for an offline `systemd/install.sh WHEELS`
set -eu
root=$(dirname "$(readlink -f "$0")")/..
PATH="$root/.venv/bin:$PATH"
glibc_minor=35

# UV_NATIVE_TLS: use the system's CA certificates, as pip does.
requirements=$(UV_NATIVE_TLS=1 uv pip compile "$root/pyproject.toml" --quiet --no-header --no-annotate \
    --python python3 --no-python-downloads --only-binary :all: \
    --python-version 3.10 --python-platform aarch64-manylinux_2_$glibc_minor)
echo "$requirements"
if ! echo "$requirements" | grep -q '^onnxruntime==1\.18\.' || ! echo "$requirements" | grep -q '^numpy==1\.'; then
    echo "Expected onnxruntime 1.18 and numpy 1: later versions abort on a Jetson with offline cores." >&2
    exit 1
fi

if [ $# != 0 ]; then
    platforms="--platform manylinux2014_aarch64 $(seq -f '--platform manylinux_2_%g_aarch64' 17 $glibc_minor)"
    # shellcheck disable=SC2086
    python3 -m pip download --quiet --no-deps --only-binary :all: --python-version 3.10 $platforms \
        --dest "$1" $requirements
    python3 -m pip wheel --quiet --no-deps --wheel-dir "$1" "$root"
fi
