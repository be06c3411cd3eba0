#!/usr/bin/env bash
# Set up, then train with MEE and the usual losses on a stereo pair and on the Mauna Loa CO2 record.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh examples
.venv/bin/python examples/stereo.py
.venv/bin/python examples/co2.py
