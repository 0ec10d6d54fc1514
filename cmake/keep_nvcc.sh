#!/bin/sh
# keep_nvcc.sh FOLDER NVCC ARGUMENT...: runs nvcc, keeping its PTX and its report in FOLDER.
folder=$1
shift
rm -f "$folder"/*.ptx
mkdir -p "$folder"
"$@" --keep --keep-dir "$folder" -Xptxas=-v >"$folder/report.txt" 2>&1
status=$?
grep -v '^ptxas info\|bytes stack frame' "$folder/report.txt" >&2
exit $status
