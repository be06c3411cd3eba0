#!/usr/bin/env bash
# Run the GPU tests, then the GPU benchmark. Arguments go to pytest.
# It installs nothing, and takes $PYTHON, or else the first of .venv and `python` that sees a card.
# Without a card it runs the tests in Triton's interpreter, and only rehearses the benchmark.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

holds() { "$1" -c "import sys, $2; sys.exit(not ($3))" 2>/dev/null; }

python="" card=false
for candidate in ${PYTHON:-.venv/bin/python python}; do
    if holds "$candidate" "torch, triton, pytest" "torch.cuda.is_available()"; then
        python="$candidate" card=true
        break
    elif holds "$candidate" torch "torch.cuda.is_available()"; then
        echo "$candidate sees a card, but lacks triton or pytest." >&2
        exit 1
    elif [[ -z "$python" ]] && holds "$candidate" "torch, triton, pytest" True; then
        python="$candidate"
    fi
done
if [[ -z "$python" ]]; then
    echo "No Python with torch, triton and pytest: run scripts/setup.sh, or set PYTHON." >&2
    exit 1
fi

# On a card nearly all the time goes into compiling the kernels' variants, which cores can share.
cores="$(env -u OMP_NUM_THREADS nproc)" options=()
if ((cores > 1)) && holds "$python" xdist True; then
    options=(--numprocesses "$((cores < 16 ? cores : 16))" --dist worksteal)
fi
if $card && ((cores < 12 || ${#options[@]} == 0)); then
    export CONTRACT_STRIDE="${CONTRACT_STRIDE:-17}"
fi
OMP_NUM_THREADS=1 "$python" -m pytest -q tests/gpu "${options[@]}" "$@"

if $card; then
    "$python" scripts/benchmarks/gpu.py
else
    echo "There is no CUDA card, so nothing is measured."
    TRITON_INTERPRET=1 "$python" scripts/benchmarks/gpu.py --rehearse
fi
