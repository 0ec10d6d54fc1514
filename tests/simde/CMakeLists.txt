# The AVX-512 and VNNI kernels, compiled against SIMDe for a processor without them, under the
# kernel harness and the tests of matmuls and graphs.
find_path(RDL_SIMDE_HEADERS simde/x86/avx512.h REQUIRED)

# The flags that these files have in the library do not reach this directory.
set(sources avx512_32.c avx512_matmul.c avx512_matmul_dot.c avx512_floats.c avx512_bfloat16.c
  avx512_transformer.c avx512_fit.c avx2_matmul_dot.c)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/kernels/isa/)
add_library(simde_kernels OBJECT ${sources})
target_include_directories(simde_kernels PRIVATE . ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(simde_kernels SYSTEM PRIVATE ${RDL_SIMDE_HEADERS})
# With names of their own, the tables cannot be mistaken for the library's.
foreach(table kernels32_avx512 matmul_avx512 matmul_avx512_dot floats_avx512 bfloat16_avx512
    transformer_avx512 fit_avx512 matmul_avx2_dot)
  target_compile_definitions(simde_kernels PRIVATE rdl_${table}=emulated_${table})
endforeach()
# Left to the linter, these files would be read a second time.
set_target_properties(simde_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_compile_options(simde_kernels PRIVATE -O0 -Wno-psabi)

add_library(simde_stand_in OBJECT stand_in.c)
target_link_libraries(simde_stand_in PRIVATE roundel_test_support)
target_link_options(simde_stand_in INTERFACE
  LINKER:--wrap=rdl_cpu_supports,--wrap=rdl_cpu_features,--wrap=rdl_kernels_for,--wrap=rdl_kernel_set_for
  LINKER:--wrap=rdl_transformer_kernels_for,--wrap=rdl_fit_kernels_for)

# A program passes only if it reached exactly these instruction sets.
function(add_simde_test name objects instructions)
  add_executable(simde_${name} $<TARGET_OBJECTS:${objects}>)
  target_link_libraries(simde_${name} PRIVATE simde_kernels simde_stand_in roundel_test_support)
  add_test(NAME simde_${name} COMMAND simde_${name} ${ARGN})
  set_tests_properties(simde_${name} PROPERTIES LABELS "emulated;simde" TIMEOUT 300
    ENVIRONMENT SIMDE_EXPECTED=${instructions})
endfunction()

add_simde_test(check roundel_check avx512,avx512bw,avx512_vnni,avx512_bf16 /avx512/32)
add_simde_test(check_avx_vnni roundel_check avx_vnni /avx2/32+dot)
# The harness has checked the kernels, so these need only show that their callers suit 16 lanes.
add_simde_test(matmul test_matmul avx512,avx512bw,avx512_vnni,avx_vnni,avx512_bf16 sample)
add_simde_test(runner test_graph_runner avx512,avx512bw,avx512_vnni,avx_vnni 100)
target_link_options(simde_runner PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc)
