#!/usr/bin/env bash
# For several nodes, set NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT on each.
set -eu
usage="usage: $0 CONFIG PROCESSES [options of enformer train]"
exec "${PYTHON:-python}" "$(dirname "$0")/train.py" "${1:?$usage}" --processes "${2:?$usage}" "${@:3}"
