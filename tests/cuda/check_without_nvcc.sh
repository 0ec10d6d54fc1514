#!/bin/sh
# check_without_nvcc.sh CMAKE SOURCE FOLDER OPTION...: AUTO goes on without nvcc, and ON says why
# it cannot.
set -eu
cmake=$1 source=$2 folder=$3
shift 3
rm -rf "$folder"
"$cmake" -S "$source" -B "$folder" "$@" -DRDL_NVCC="$folder/missing" -DRDL_CUDA=AUTO >/dev/null
if grep -q RDL_FATBIN "$folder/compile_commands.json"; then
    echo "error: the build expects kernels"
    exit 1
fi
if "$cmake" "$folder" -DRDL_CUDA=ON >"$folder/said.txt" 2>&1; then
    echo "error: RDL_CUDA=ON went on without nvcc"
    exit 1
fi
grep 'RDL_CUDA=ON needs Linux and nvcc' "$folder/said.txt"
