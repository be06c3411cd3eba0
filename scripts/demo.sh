#!/usr/bin/env bash
# Set up, then fit the Mauna Loa CO2 record with four losses under three kinds of label noise.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh examples
exec .venv/bin/python examples/co2.py "$@"
