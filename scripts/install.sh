#!/bin/sh
# Installs edge-asd into .venv, on Debian or Ubuntu. With "dev", also all that the tests and checks need.
set -eu
cd "$(dirname "$0")/.."

packages=libportaudio2
python3 -c 'import ensurepip' 2>/dev/null || packages="$packages python3-venv"
if [ "${1:-}" = dev ]; then
    packages="$packages git mosquitto mosquitto-clients nats-server"
    packages="$packages libasound2-plugins pulseaudio pulseaudio-utils"
    packages="$packages alsa-utils systemd faketime chromium chromium-driver gcc libasound2-dev"
fi
# shellcheck disable=SC2086
if ! dpkg -s $packages >/dev/null 2>&1; then
    [ "$(id -u)" = 0 ] && sudo= || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $packages
fi

[ -x .venv/bin/pip ] || python3 -m venv .venv
pip=".venv/bin/pip install --quiet --disable-pip-version-check"
if [ "${1:-}" = dev ]; then
    $pip --no-compile torch==2.13.0
    $pip --no-compile --editable '.[test,lint]'
    # The tests' independent Sparkplug decoder. It asks for an older paho, which its decoding does not use.
    $pip --no-deps pysparkplug==0.6.1
else
    $pip --editable .
fi
