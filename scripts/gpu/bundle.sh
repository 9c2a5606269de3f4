#!/usr/bin/env bash
# Writes .bundle/, which with the tracked files is all that check.sh needs on a machine with no network and no Rust.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly PEER=moshi==0.2.13
readonly MOST_BYTES=60000000

mkdir -p .bundle
echo '*' > .bundle/.gitignore

cargo build --release --locked
strip -o .bundle/moshi-bridge "${CARGO_TARGET_DIR:-target}/release/moshi-bridge"
gzip --force .bundle/moshi-bridge

if ! compgen -G ".bundle/${PEER/==/-}-*.whl" > /dev/null; then
  rm -f .bundle/*.whl
  python3 -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: --dest .bundle "$PEER"
fi

bytes=$({ git ls-files -z; printf '%s\0' .bundle/*; } | du --bytes --total --files0-from=- | tail -n 1 | cut -f 1)
echo "The bundle and the tracked files come to $((bytes / 1000000)) MB."
if ((bytes > MOST_BYTES)); then
  echo "error: that is over $((MOST_BYTES / 1000000)) MB; remove the large file that was added" >&2
  exit 1
fi
