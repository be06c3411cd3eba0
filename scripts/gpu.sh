#!/usr/bin/env bash
# Report on this machine's card: a verdict and the headline figures first, in Markdown, then the GPU
# tests and the other benchmarks. A step that fails does not stop the rest. Arguments go to pytest.
# It installs nothing, and takes $PYTHON, or else the first of .venv and `python` that sees a card.
# Without a card it runs the tests in Triton's interpreter, and measures nothing.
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

status=0
if $card; then
    "$python" scripts/benchmarks/gpu.py verdict modules mee || status=1
else
    echo "There is no CUDA card, so nothing is measured."
    TRITON_INTERPRET=1 "$python" scripts/benchmarks/gpu.py --dry-run || status=1
fi

# On a card nearly all the time goes into compiling the kernels' variants, which cores can share.
cores="$(env -u OMP_NUM_THREADS nproc)" options=()
if ((cores > 1)) && holds "$python" xdist True; then
    options=(--numprocesses "$((cores < 16 ? cores : 16))" --dist worksteal)
fi
$card || options+=(--full)
OMP_NUM_THREADS=1 "$python" -m pytest -q tests/gpu "${options[@]}" "$@" || status=1

if $card; then
    "$python" scripts/benchmarks/gpu.py entropy exponentials narrow || status=1
fi
exit $status
