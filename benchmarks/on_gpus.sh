#!/usr/bin/env bash
# The GPU benchmarks and tests, most informative first, within eight minutes. One GPU is enough.
# Usage: benchmarks/on_gpus.sh [FOLDER]. Each part's output goes to a file in FOLDER, runs/on_gpus by default, as it comes.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$(command -v .venv/bin/python || command -v python3)}
results=${1:-runs/on_gpus}
limit=${LIMIT_SECONDS:-465}
export PYTHONUNBUFFERED=1

"$python" -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: PyTorch sees no GPU')" || exit 1
mkdir -p "$results"
status=0

part() {  # its name, the hundredths of the limit by which it must have ended, and Python's arguments
    local name=$1 seconds=$((limit * $2 / 100 - SECONDS))
    shift 2
    echo "== $name"
    timeout --kill-after 5 $((seconds > 1 ? seconds : 1)) "$python" "$@" 2>&1 | tee "$results/$name.txt"
    case ${PIPESTATUS[0]} in
        0) ;;
        124 | 137) echo "$name was cut short; raise LIMIT_SECONDS to finish it" | tee -a "$results/$name.txt" ;;
        *) status=1 ;;
    esac
}

part graphs 22 -m benchmarks.whole_step --steps shardhead shardhead-eager process-per-gpu
part fused-head 55 -m benchmarks.head --precision fp16 --classes 1000000 \
    --heads shardhead-compiled shardhead-compiled-bf16 shardhead bare-products plain plain-compiled
part tests 100 -m pytest tests/gpu/test_graphs.py tests/gpu --verbose -rs --tb=short
exit "$status"
