#!/bin/sh
# Installs or upgrades the edge-asd service. The config and the state are preserved.
#
#   sudo systemd/install.sh           from this checkout, with packages from PyPI
#   sudo systemd/install.sh WHEELS    offline, from the output directory of `pip wheel . -w WHEELS`
#                                     or of `scripts/resolve_jetson.sh WHEELS`
#
# PYTHON names the interpreter, which has to be outside /home and /root: the sandbox hides those.
set -eu
umask 022
script_dir=$(dirname "$(readlink -f "$0")")
venv=/opt/edge-asd

if [ "$(id -u)" != 0 ]; then
    echo "Run this with sudo." >&2
    exit 1
fi

"${PYTHON:-/usr/bin/python3}" -m venv $venv
if [ $# = 0 ]; then
    $venv/bin/pip install "$script_dir/.."
else
    $venv/bin/pip install --no-index --find-links "$1" --upgrade --force-reinstall edge-asd
fi
$venv/bin/python "$script_dir/link_tensorrt.py" || echo "Warning: TensorRT was not linked into $venv." >&2

install -D -m 644 "$script_dir/edge-asd.sysusers" /etc/sysusers.d/edge-asd.conf
systemd-sysusers edge-asd.conf
install -d -m 750 -o edge-asd -g edge-asd /var/lib/edge-asd
# In release 0.1.0, `sudo edge-asd check` left its engines unreadable for the service.
[ ! -d /var/lib/edge-asd/engines ] || chown -hR edge-asd: /var/lib/edge-asd/engines
install -d /etc/edge-asd
[ -e /etc/edge-asd/config.yaml ] || install -m 644 "$script_dir/../config.yaml" /etc/edge-asd/
# The default state_dir is "state" beside the config, so this link gives commands the service's state.
[ -e /etc/edge-asd/state ] || ln -s /var/lib/edge-asd /etc/edge-asd/state

# sudo drops the environment, so the wrapper sets the paths of the service's config and secrets.
install -D -m 755 /dev/stdin /usr/local/bin/edge-asd <<'WRAPPER'
#!/bin/sh
export EDGE_ASD_CONFIG="${EDGE_ASD_CONFIG-/etc/edge-asd/config.yaml}"
export CREDENTIALS_DIRECTORY="${CREDENTIALS_DIRECTORY-/etc/edge-asd}"
exec /opt/edge-asd/bin/edge-asd "$@"
WRAPPER

install -m 644 "$script_dir/edge-asd.service" "$script_dir/edge-asd-web.service" /etc/systemd/system/
systemctl daemon-reload
systemctl try-restart edge-asd.service edge-asd-web.service
echo "Installed. Edit /etc/edge-asd/config.yaml, then: sudo systemctl enable --now edge-asd"
