#!/bin/sh
# Writes the CUDA tables into the folder given. Needs a GPU, and gradaudit on the PATH.
set -eu
out=$(cd "$1" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3 benchmarks/checker_speed.py --device cuda >"$out/cuda-checker.md"

cd "$work"
scan() {
    name=$1
    shift
    gradaudit scan "$@" || [ $? = 1 ] # 1 is a finding
    cp reports/gradaudit/report.md "$out/$name.md"
}
scan cuda-opinfos opinfos --all --timeout 2s
scan cuda-torch torch --device cuda --ci-devices cuda
