#!/bin/sh
# check_includes.sh SOURCES: the includes of src/ point one way.
set -eu
cd "$1"

# A file may include from its own folder, and from the folders on the lines above it. A folder that
# is not named here counts as its parent.
layers='
core
format lanes
math
kernels
tensor
storage
quantize
fit matmul optimizer statistics
cuda graph transformer
graph/passes graph/run
graph/ops/shared
graph/ops kernels/isa selftest
'

grep -rnE '^ *# *include *"' . | LAYERS=$layers awk -F'"' '
    BEGIN {
        lines = split(ENVIRON["LAYERS"], line, "\n")
        for (i = 1; i <= lines; i++)
            for (n = split(line[i], names, " "); n > 0; n--) height[names[n]] = i
    }
    function layer_of(path) {
        if (path ~ /\.\./) return ""
        while (sub(/\/[^\/]*$/, "", path))
            if (path in height) return path
        return ""
    }
    function refuse(why) {
        print "error: src/" place[1] ":" place[2] " includes " $2 ", but " why
        failed = 1
    }
    {
        split(substr($1, 3), place, ":")
        from = layer_of(place[1])
        to = layer_of($2)
        if (from == "" || to == "") refuse("both paths must start with a folder of the table of layers")
        else if (from != to && height[to] >= height[from]) refuse(from " may not depend on " to)
    }
    END {
        if (!failed) print "all " NR " includes point one way"
        exit failed || NR == 0
    }'
