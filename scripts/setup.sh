#!/usr/bin/env bash
# Install torchitl into .venv with the given extra, unless that is already done.
# Set PYTHON to choose the interpreter.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

extra="${1:-test}"
stamp=".venv/installed-$extra"
wanted="$(pwd -P | cat - pyproject.toml constraints.txt | cksum)"
if [[ ! -f "$stamp" || "$(<"$stamp")" != "$wanted" ]]; then
    echo "Installing torchitl[$extra] into .venv ..."
    [[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
    .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$extra]"
    echo "$wanted" >"$stamp"
fi
