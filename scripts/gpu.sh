#!/usr/bin/env bash
# Report on this machine's accelerator: a verdict and the headline figures first, in Markdown. Where
# Triton serves, the GPU tests and the other benchmarks follow, and a step that fails does not stop
# the rest. Arguments go to pytest.
# It installs nothing, and takes $PYTHON, or else the first of .venv and `python` that sees a device.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

holds() { "$1" -c "import sys, $2; sys.exit(not ($3))" 2>/dev/null; }

python=""
for candidate in ${PYTHON:-.venv/bin/python python}; do
    if holds "$candidate" torch "torch.accelerator.is_available()"; then
        python="$candidate"
        break
    fi
done
if [[ -z "$python" ]]; then
    echo "No Python here sees an accelerator; set PYTHON to one that does." >&2
    echo "Without one, 'scripts/test.sh --full tests/gpu' uses Triton's interpreter." >&2
    exit 1
fi

status=0
"$python" scripts/benchmarks/verdict.py || status=1
if ! holds "$python" "torch, pytest, torchitl.kernels.backends as backends" \
    "backends.preferred(torch.device('cuda')) == 'triton'"; then
    echo "The tests and the other benchmarks need pytest, Triton and an NVIDIA card from sm_80 on."
    exit $status
fi

# Nearly all the time goes into compiling the kernels' variants, which cores can share.
cores="$(env -u OMP_NUM_THREADS nproc)" options=()
if ((cores > 1)) && holds "$python" xdist True; then
    options=(--numprocesses "$((cores < 16 ? cores : 16))" --dist worksteal)
fi
OMP_NUM_THREADS=1 "$python" -m pytest -q tests/gpu "${options[@]}" "$@" || status=1
"$python" scripts/benchmarks/gpu.py || status=1
exit $status
