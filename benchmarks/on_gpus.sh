#!/usr/bin/env bash
# Does shardhead work on these GPUs, and how fast? One GPU is enough, and nothing is downloaded.
# Usage: benchmarks/on_gpus.sh [FOLDER]. The last lines are a table to paste into a bug report.
#   FOLDER          gets each part's output and that table (default: runs/on_gpus)
#   PARTS           which to run (default: "readme face finetune tests step head")
#   LIMIT_SECONDS   a part that takes longer shows where it stood, and fails (default: 1200)
#   TRAIN_FLAGS     more flags for the three runs of train.py
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$(command -v .venv/bin/python || command -v python3)}
results=${1:-runs/on_gpus}
limit=${LIMIT_SECONDS:-1200}
export PYTHONUNBUFFERED=1 PYTHONFAULTHANDLER=1 HF_HUB_OFFLINE=1
ulimit -c 0 # a time-out aborts Python, which then prints every thread's traceback

gpus=$("$python" -c "import torch; print(torch.cuda.device_count())") || exit 1
((gpus)) || { echo "error: PyTorch sees no GPU: see nvidia-smi, and install a CUDA build of torch" >&2; exit 1; }
mkdir -p "$results" && scratch=$(mktemp -d) || exit 1
table=$results/summary.md
{
    "$python" -c "import sys, torch; print(f'$gpus x {torch.cuda.get_device_name()}, torch {torch.__version__}, Python', sys.version.split()[0])"
    echo "shardhead $(git describe --always --dirty 2> /dev/null)"
    printf '\n| Part | Result | Seconds | Last word |\n|---|---|--:|---|\n'
} > "$table"
status=0 running=

row() { # the result of the running part
    local file=$results/$running.txt said
    said=$(tr '\r' '\n' < "$file" | grep -E '^(error: |[A-Za-z_.]*(Error|Exception): |done at step|=+ .* (passed|failed))' | tail -n 1)
    echo "| $running | $1 | $((SECONDS - start)) | $(sed 's/: the checkpoints.*//; s/^=* *//; s/ *=*$//; s/|/ /g' <<< "$said" | cut -c 1-160) |" >> "$table"
    grep -E '^FAILED [^ ]+$' "$file" | sed 's/^FAILED \(.*\)/| | FAILED | | \1 |/' >> "$table"
    running=
}
finish() {
    [[ $running ]] && row STOPPED
    rm -rf "$scratch"
    printf '\n%s\n' "$(cat "$table")"
}
trap finish EXIT
trap 'exit 130' INT TERM

run() { # Python's arguments
    running=$part start=$SECONDS
    echo "== $part: python $*"
    timeout --foreground --signal ABRT --kill-after 10 "$limit" "$python" "$@" 2>&1 | tee "$results/$part.txt"
    case ${PIPESTATUS[0]} in
        0) row passed; return ;;
        124) row "TIMED OUT" ;;
        *) row FAILED ;;
    esac
    status=1
    echo "== $(grep "^| $part |" "$table")"
}
train() { run train.py "$@" --out_dir "$scratch/$part" ${TRAIN_FLAGS:-}; }
recipe() { # on the built-in identities
    train --recipe "$part" --num_workers 8 --max_steps 30 --log_every 10 "$@"
}

for part in ${PARTS:-readme face finetune tests step head}; do
    case $part in
        readme) train --gpus "$( ((gpus >= 4)) && echo 0,1,2,3 || echo "0,$((gpus > 1))")" ;;
        face) recipe --batch_size $((64 * gpus)) ;;
        finetune) recipe --gpus 0 --pretrained none ;;
        tests) SHARDHEAD_REAL_GPUS=1 run -m pytest tests/gpu --verbose -rs --tb=short -p no:cacheprovider -p no:logging ;;
        step) run -m benchmarks.whole_step --batch_size $((128 * gpus)) --steps shardhead shardhead-eager arcface-torch ;;
        head) run -m benchmarks.head --precision fp16 --classes 1000000 \
            --heads shardhead-compiled shardhead-compiled-bf16 shardhead bare-products plain plain-compiled ;;
        *) echo "error: PARTS has $part: choose from readme, face, finetune, tests, step and head" >&2; exit 1 ;;
    esac
done
exit "$status"
