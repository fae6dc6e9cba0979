#!/usr/bin/env bash
# Prints the folder that holds PostgreSQL, Vault, Python drivers and linters, fetching them on first use.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

if [ "$(id -u)" = 0 ]; then
  # PostgreSQL runs as nobody, who cannot read root's home.
  default_cache=/var/cache/leasepool
else
  default_cache=${XDG_CACHE_HOME:-$HOME/.cache}/leasepool
fi
cache=${LEASEPOOL_CACHE:-$default_cache}
prefix=$cache/tools-$(cat "$scripts"/*-packages.txt | cksum | cut -d' ' -f1)

if [ ! -e "$prefix/.complete" ]; then
  echo "Fetching PostgreSQL, Vault and test tools from conda-forge into $prefix" >&2
  umask 022
  export PIP_ROOT_USER_ACTION=ignore
  rm -rf "$prefix"
  python3 -m pip install --quiet --upgrade --target "$cache/installer" py-rattler==0.30.0 >&2
  PYTHONPATH=$cache/installer python3 "$scripts/install_tools.py" "$scripts/conda-packages.txt" "$prefix" >&2
  "$prefix/bin/python" -m pip install --quiet --requirement "$scripts/python-packages.txt" >&2
  touch "$prefix/.complete"
fi
echo "$prefix/bin"
