#!/bin/sh
# check_barriers.sh TEST SOURCE...: without any one barrier of the sources, the test must find a
# wrong result in some thread order.
set -eu
test=$1
shift
barriers=$(grep -Hn '__syncthreads()' "$@" | sed 's|^.*/\([^/:]*:[0-9]*\):.*|\1|')
[ -n "$barriers" ]
for barrier in $barriers; do
    for order in forward reverse shuffled; do
        if EMULATOR_DROP_BARRIER=$barrier EMULATOR_ORDER=$order "$test" $order 2>&1 |
            grep -q "memory equals the host's\|gave other bits"; then
            echo "$barrier is missed in $order order"
            continue 2
        fi
    done
    echo "error: nothing fails without the barrier at $barrier"
    exit 1
done
