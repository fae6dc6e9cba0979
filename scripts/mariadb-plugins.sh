#!/usr/bin/env bash
# Prints the folder of MariaDB's plugins. Debian has them only in the package that also starts a server on port 3306,
# so if that is not installed, it is unpacked into target/.
set -euo pipefail

if ! PATH=$PATH:/usr/sbin command -v mariadbd mariadb-dump >/dev/null; then
  echo "MariaDB is not installed. Install Debian's mariadb-server-core and mariadb-client." >&2
  exit 1
fi
plugins=/usr/lib/mysql/plugin
if [ ! -e $plugins/auth_ed25519.so ]; then
  unpacked=$(cd "$(dirname "$0")/.." && pwd)/target/mariadb
  plugins=$unpacked$plugins
  if [ ! -e "$plugins/auth_ed25519.so" ]; then
    mkdir -p "$unpacked"
    (cd "$unpacked" && apt-get download -qq mariadb-server && dpkg -x mariadb-server_*.deb .) >&2
  fi
fi
echo "$plugins"
