# Each fuzz_*.c is a libFuzzer target. CTest gives each a short run with a fixed seed, and the
# target `fuzz` gives each RDL_FUZZ_SECONDS, keeping its corpus and its findings in this folder.
set(RDL_FUZZ_SECONDS 600 CACHE STRING "How long the target `fuzz` runs each fuzzer")

add_library(fuzz_support OBJECT converted.c descriptors.c fuzz.c)
target_link_libraries(fuzz_support PUBLIC roundel_test_support)
target_link_options(fuzz_support INTERFACE -fsanitize=fuzzer)
# The sanitizer looks up its default options in the program.
set_target_properties(fuzz_support PROPERTIES C_VISIBILITY_PRESET default)
add_custom_target(fuzz)

function(add_fuzzer name runs)
  add_executable(fuzz_${name} fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
  set(options -max_len=512 -len_control=0 -timeout=60 -rss_limit_mb=1024
    -print_funcs=0 -artifact_prefix=${name}-)
  add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${options} -seed=1 -runs=${runs} -verbosity=0)
  # A target that is nearly always refused checks little.
  set_tests_properties(fuzz_${name} PROPERTIES TIMEOUT 300
    FAIL_REGULAR_EXPRESSION "past validation: [0-2]%")
  add_custom_target(run_fuzz_${name}
    COMMAND ${CMAKE_COMMAND} -E make_directory corpus/${name}
    COMMAND fuzz_${name} ${options} -max_total_time=${RDL_FUZZ_SECONDS} corpus/${name} VERBATIM)
  add_dependencies(fuzz run_fuzz_${name})
endfunction()

add_fuzzer(scheme 800)
add_fuzzer(dequantize 400)
add_fuzzer(matmul 400)
add_fuzzer(graph 500)
add_fuzzer(graph_file 500)
add_fuzzer(observer 200)
