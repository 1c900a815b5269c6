#!/usr/bin/env bash
# The CUDA tests, a short real training run and the benchmark, stopped within ten minutes in all.
# DATA has images and masks. OUT gets a log for each step; speed.md has docs/speed.md's GPU rows.
set -u
usage="usage: $0 DATA OUT"
data=$(realpath "${1:?$usage}") out=$(realpath -m "${2:?$usage}") python=${PYTHON:-python}
device=${DEVICE:-cuda} limit=${SECONDS_IN_ALL:-580}
mkdir -p "$out" && cd "$(dirname "$0")/.." || exit 1
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
"$python" -c "import torch; print(torch.__version__, torch.zeros(1, device='$device').device)" || exit 1
if [[ $device == cuda* ]]; then nvidia-smi -L | tee "$out/gpus.txt"; fi

# run_step LOG SECONDS ARGUMENTS…: runs Python for that long at most, and never past the limit.
run_step() {
    local log=$1 remaining=$((limit - SECONDS)) status=124
    remaining=$((remaining < $2 ? remaining : $2))
    ((remaining > 0)) && { timeout -k 5 "$remaining" "$python" "${@:3}" >>"$out/$log" 2>&1; status=$?; }
    case $status in
        0) echo "$log: done" ;;
        124 | 137) echo "$log: out of time. To finish it: $python ${*:3}" ;;
        *) echo "$log: FAILED" ;;
    esac
    return $status
}

failed=0 run=$(mktemp -d "$out/run.XXXX")
run_step tests.log 200 -m pytest -m cuda -rs tests/engine/test_cuda.py tests/acceleration/test_graphs.py &
tests=$!
run_step train.log 150 -m enformer_mm train enformer_lite_mini --data "$data" --work-dir "$run" \
    --no-pretrained --epochs 3 --device "$device" &&
    run_step test.log 50 -m enformer_mm test "$run" --data "$data" --device "$device" || failed=1
wait $tests || failed=1

benchmark=(benchmarks/speed.py --data "$data" --device "$device" --scratch "$out/scratch")
benchmark+=(--models enformer_lite_small enformer --parts inference training)
run_step speed.md 300 "${benchmark[@]}" || failed=1
# Compiling can take longer than the time that is left. The rows that were reached are kept.
run_step speed.md "$limit" "${benchmark[@]}" --compile || (($? == 124)) || failed=1
grep '^|' "$out/speed.md"
exit $failed
