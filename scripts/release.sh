#!/usr/bin/env bash
# Builds leasepool with profile-guided optimisation, and leaves it in the folder that the argument names.
set -euo pipefail
scripts=$(cd "$(dirname "$0")" && pwd)
output=${1:?name the folder for the binary}

for program in cargo rustc cc make python3 sysbench; do
  command -v "$program" >/dev/null || { echo "the optimised build needs $program on the PATH" >&2; exit 1; }
done
# Cargo does not rebuild a dependency when the profile changes, so each build starts from nothing.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The format of a profile belongs to one release of LLVM.
rustc -vV | sed -n 's/^LLVM version: \([0-9]*\).*/llvm-tools \1.*/p' >"$work/llvm-tools.txt"
llvm=$("$scripts/tools.sh" "$work/llvm-tools.txt")
tools=$("$scripts/tools.sh")
# Whatever keeps the databases from starting should show before the long build.
"$tools/python" -B "$scripts/train.py"

host=$(rustc --print host-tuple)
binaries=$work/$host/release
# With --target, the flags do not apply to build scripts and macros.
build() {
  RUSTFLAGS="${RUSTFLAGS:-} $*" cargo build --release --locked --bin leasepool --target "$host" --target-dir "$work"
}

build "-Cprofile-generate=$work/counts"
"$tools/python" -B "$scripts/train.py" "$binaries"
"$llvm/llvm-profdata" merge --output "$work/profile" "$work/counts"
# The linker keeps the code that ran apart from the rest, so less of the file is resident.
build "-Cprofile-use=$work/profile" -Clink-arg=-Wl,-z,keep-text-section-prefix
install -D "$binaries/leasepool" "$output/leasepool"
