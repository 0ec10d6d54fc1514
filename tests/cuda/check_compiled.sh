#!/bin/sh
# check_compiled.sh FOLDER: judges what cmake/keep_nvcc.sh kept of the build.
set -eu
cd "$1"
fail() {
    echo "error: $*"
    exit 1
}

kernels=$(cat ./*.ptx | grep -c '\.entry rdl_kernel_') || fail "the PTX has no kernel"
[ "$(grep -c ' 0 bytes spill stores, 0 bytes spill loads' report.txt)" -ge "$kernels" ] ||
    fail "fewer than $kernels kernels are reported free of spills"
! grep -B 1 ' [1-9][0-9]* bytes spill' report.txt || fail "a kernel spills"

# The assembler may fuse an addition and a product only if they name no rounding mode. The source
# asks for no fused operation on float32.
grep -q 'mul\.rn\.f32' ./*.ptx || fail "the PTX has no product with a rounding mode"
! grep -m 3 -E '\b(add|sub|mul|mad)\.f(32|64)|\b(fma|mad)\.r[a-z]+\.f32' ./*.ptx || fail "operations are or may be fused"
! grep -m 3 -E '\.(ftz|approx|full)\.' ./*.ptx || fail "operations flush or estimate"
echo "$kernels kernels: no spills, contraction, flushing or estimates"
