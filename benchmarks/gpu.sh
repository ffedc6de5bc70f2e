#!/usr/bin/env bash
# Runs the GPU checks of docs/speed.md in order. Each stage appends to its own log, and is skipped once it has succeeded.
#
#     [PLANKTON=DIRECTORY] [CIFAR10=DIRECTORY] benchmarks/gpu.sh [OUTPUT_DIRECTORY]
#
# PLANKTON is a layout from folders.py. CIFAR10 has train/ and test/ directories; without it, USB downloads the dataset.
set -uo pipefail
cd "$(dirname "$0")/.."
output_directory="${1:-runs/gpu}"
python -c "import torch; print(torch.cuda.get_device_name())" || exit 2
mkdir -p "$output_directory"
status=0

run_stage() {
    local name="$1"
    shift
    [[ -e "$output_directory/$name.done" ]] && return
    if { time "$@"; } 2>&1 | tee -a "$output_directory/$name.log"; then
        touch "$output_directory/$name.done"
    else
        status=1
    fi
}

run_stage tests python -m pytest -n 8 -v --tb=short
run_stage steps python benchmarks/gpu_steps.py "$output_directory/steps.jsonl"
if [[ -n "${PLANKTON:-}" ]]; then
    run_stage plankton python -m usb_simis train --data "$PLANKTON" --out "$output_directory/plankton" --resume
else
    echo "Skipped the plankton stage, because PLANKTON is not set"
fi
run_stage long_runs python -m usb_simis compare num_train_iter=32768 epoch=32 ${CIFAR10:+"--data=$CIFAR10"} \
    --sweep config=paper/cifar10_1500_100,paper/cifar10_1500_100_reversed --methods simpro,simis_la,simis_plus \
    --seeds 0 --jobs 6 --out "$output_directory/long_runs"
exit $status
