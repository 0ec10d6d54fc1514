#!/bin/bash
# check_allocation_sites.sh TEST SOURCES: test_out_of_memory, built with line numbers, must pass, and
# must have failed an allocation under every line of the sources that asks for memory.
set -euo pipefail
test=$1
cd "$2"
asks='\b(malloc|calloc|realloc(array)?|aligned_alloc|posix_memalign|strn?dup|mmap|rdl_allocate|rdl_heap_take|rdl_team_make)\('
# Definitions start a line, and a team without panels allocates nothing. cuda/startup_check.c runs only
# where there is a driver, so tests/cuda/faults.c fails it.
sites=$(grep -rnE --include='*.[ch]' "$asks" . | grep -vE '^[^:]*:[0-9]+:[a-z]|rdl_team_make\(.*, 0, [^ ]*\);|^./cuda/startup_check.c' |
    cut -d: -f1,2 | cut -c3- | sort)
# GNU's misses the calls that Clang inlines.
addr2line=$(command -v llvm-addr2line || echo addr2line)
failed=$("$test" sites | sort -u | "$addr2line" -i -e "$test" |
    sed -n 's|^.*/src/\([^ ]*\).*|\1|p' | sort -u)
missed=$(comm -23 <(echo "$sites") <(echo "$failed"))
if [[ -z $sites || -n $missed ]]; then
    printf 'error: test_out_of_memory fails no allocation at these lines of src/:\n%s\n' "$missed"
    exit 1
fi
echo "all $(wc -l <<<"$sites") sites failed"
