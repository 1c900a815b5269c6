#!/usr/bin/env bash
# What each part of enformer_fast contributes, at 160 steps each. Run it again to resume.
set -eu
usage="usage: $0 DATA POLYP_FREE OUT"
data=${1:?$usage} clean=${2:?$usage} out=${3:?$usage} here=$(dirname "$0")

variant() {
    local run=$out/$1
    shift
    [[ -e $run/test/report.html ]] && return
    enformer train "$@" --data "$data" --work-dir "$run" --epochs 1 --steps 160 --resume
    enformer test "$run" --data "$data" --negatives "$clean/test" --threshold 0.5 --min-area 0 --min-confidence 0
}

variant both enformer_fast --negatives "$clean/train"
variant resnet_alone "$here/resnet_alone.py" --negatives "$clean/train"
variant vit_alone "$here/vit_alone.py" --negatives "$clean/train"
variant no_polyp_free_frames enformer_fast
enformer compare "$out"/{both,vit_alone,resnet_alone,no_polyp_free_frames}/test --out "$out/tables"
