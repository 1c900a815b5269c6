#!/usr/bin/env bash
# For several nodes, set NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT on each.
set -eu
usage="usage: $0 CONFIG CHECKPOINT PROCESSES [options of enformer test]"
exec "${PYTHON:-python}" "$(dirname "$0")/test.py" "${1:?$usage}" "${2:?$usage}" --processes "${3:?$usage}" "${@:4}"
