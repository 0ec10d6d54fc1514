# The folders are those of src/; library/ has the tests of every call, and check/ the kernel harness.
# Each test_*.c is one program. It exits with 77, after saying why, if it cannot run here.
file(GLOB test_sources CONFIGURE_DEPENDS */test_*.c)
file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
list(FILTER support_sources EXCLUDE REGEX "/scarce\\.c$")
add_library(roundel_test_support STATIC ${support_sources})
target_include_directories(roundel_test_support PUBLIC support ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(roundel_test_support PUBLIC roundel_static Threads::Threads m)

add_library(roundel_scarce OBJECT support/scarce.c)
target_link_libraries(roundel_scarce PUBLIC roundel_test_support)
target_link_options(roundel_scarce INTERFACE
  LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc,--wrap=free)

foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE roundel_test_support)
  if(name STREQUAL test_out_of_memory AND RDL_SANITIZE)
    add_test(NAME ${name} COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/library/check_allocation_sites.sh
      $<TARGET_FILE:${name}> ${PROJECT_SOURCE_DIR}/src)
  else()
    add_test(NAME ${name} COMMAND ${name})
  endif()
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endforeach()

add_test(NAME includes
  COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/library/check_includes.sh ${PROJECT_SOURCE_DIR}/src)

add_test(NAME test_fork COMMAND test_threads fork)
set_tests_properties(test_fork PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
if("${CMAKE_CROSSCOMPILING_EMULATOR}${CMAKE_TEST_LAUNCHER}" MATCHES qemu)
  set_tests_properties(test_fork test_pool PROPERTIES ENVIRONMENT UNDER_QEMU=1)
elseif(RDL_SANITIZE STREQUAL thread)
  set_tests_properties(test_fork test_pool PROPERTIES ENVIRONMENT TSAN_OPTIONS=die_after_fork=0)
endif()

# All that a build with ThreadSanitizer needs.
set(thread_tests test_concurrent test_pool)
add_custom_target(thread_tests)
add_dependencies(thread_tests ${thread_tests})
set_tests_properties(${thread_tests} PROPERTIES LABELS threads)

set_tests_properties(test_strided PROPERTIES LABELS large)

target_link_libraries(test_out_of_memory PRIVATE roundel_scarce)
set_tests_properties(test_out_of_memory PROPERTIES LABELS allocations)

target_link_options(test_graph_runner PRIVATE
  LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc)

target_link_options(test_selftest PRIVATE
  LINKER:--wrap=rdl_round,--wrap=rdl_quantize,--wrap=rdl_optimizer_step,--wrap=rdl_matmul)

add_dependencies(test_unload roundel_shared)
target_compile_definitions(test_unload PRIVATE SHARED_LIBRARY="$<TARGET_FILE:roundel_shared>")
target_link_libraries(test_unload PRIVATE ${CMAKE_DL_LIBS})

add_subdirectory(check)
