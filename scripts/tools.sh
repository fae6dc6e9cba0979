#!/usr/bin/env bash
# Prints the folder that holds PostgreSQL, Vault, Python drivers and linters, fetching them on first use.
# Given a list of conda-forge packages, it does the same for those alone, in another folder.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)

if [ "$(id -u)" = 0 ]; then
  # PostgreSQL runs as nobody, who cannot read root's home.
  default_cache=/var/cache/leasepool
else
  default_cache=${XDG_CACHE_HOME:-$HOME/.cache}/leasepool
fi
cache=${LEASEPOOL_CACHE:-$default_cache}
if [ $# = 0 ]; then
  lists=("$scripts"/*-packages.txt)
  contents="PostgreSQL, Vault and test tools"
else
  lists=("$1")
  contents="the packages in $1"
fi
prefix=$cache/tools-$(cat "${lists[@]}" | cksum | cut -d' ' -f1)

if [ ! -e "$prefix/.complete" ]; then
  echo "Fetching $contents from conda-forge into $prefix" >&2
  umask 022
  export PIP_ROOT_USER_ACTION=ignore
  rm -rf "$prefix"
  python3 -m pip install --quiet --upgrade --target "$cache/installer" py-rattler==0.30.0 >&2
  PYTHONPATH=$cache/installer python3 "$scripts/install_tools.py" "${1:-$scripts/conda-packages.txt}" "$prefix" >&2
  if [ $# = 0 ]; then
    "$prefix/bin/python" -m pip install --quiet --requirement "$scripts/python-packages.txt" >&2
  fi
  touch "$prefix/.complete"
fi
echo "$prefix/bin"
