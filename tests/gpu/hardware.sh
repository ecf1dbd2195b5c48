#!/usr/bin/env bash
# Runs the GPU tests and then the GPU benchmark, in under 8 minutes. One card is enough.
# With --fake it rehearses both on fake GPUs. PYTHON names the interpreter.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-.venv/bin/python}

case "$*" in
    "")
        benchmark=()
        # Without this check, the tests would quietly use fakes.
        timeout 20 "$python" -c '
import sys, kvstore
try:
    kvstore.create("nccl").close()
except kvstore.UnavailableError as error:
    sys.exit(str(error))'
        ;;
    --fake)
        benchmark=(--fake 1 --steps 2)
        export CUDA_VISIBLE_DEVICES=
        ;;
    *)
        echo "usage: $0 [--fake]" >&2
        exit 2
        ;;
esac

export NCCL_SOCKET_IFNAME=lo NCCL_DEBUG=${NCCL_DEBUG:-WARN}
export NCCL_MULTI_RANK_GPU_ENABLE=1  # several ranks on one card, from NCCL 2.30.3
export CUDA_DEVICE_MAX_CONNECTIONS=32  # or one rank's stream may queue behind another's

status=0
# Ranks that share a card wait for each other, so all of their blocks must fit on it at once.
NCCL_MAX_CTAS=4 NCCL_NVLS_ENABLE=0 timeout --foreground --kill-after=5 330 \
    "$python" -m pytest -q --maxfail=20 -rfEs tests/gpu tests/behaviour \
    -k "(gpu or nccl) and not test_fake_ and not test_costs" || status=$?
timeout --foreground --kill-after=5 110 "$python" -m benchmarks.gpu "${benchmark[@]}" || status=$?
exit "$status"
