#!/usr/bin/env bash
# Build the manual as a site, in build/manual. Any warning, such as a broken link, is an error.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh test
.venv/bin/python -m sphinx --quiet --fresh-env --fail-on-warning --conf-dir docs/site . build/manual
echo "Open build/manual/index.html"
