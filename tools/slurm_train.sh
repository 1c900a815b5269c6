#!/usr/bin/env bash
# GPUS, GPUS_PER_NODE, CPUS_PER_TASK and SRUN_ARGS shape the job.
set -eu
usage="usage: $0 PARTITION JOB_NAME CONFIG [options of enformer train]"
gpus=${GPUS:-4}
per_node=${GPUS_PER_NODE:-$gpus}
# shellcheck disable=SC2086  # SRUN_ARGS is a list of words.
exec srun --partition="${1:?$usage}" --job-name="${2:?$usage}" --gres="gpu:$per_node" --ntasks="$gpus" \
    --ntasks-per-node="$per_node" --cpus-per-task="${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
    "${PYTHON:-python}" -u "$(dirname "$0")/train.py" "${3:?$usage}" --launcher slurm "${@:4}"
