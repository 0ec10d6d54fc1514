# Each test_*.c is one program. It exits with 77, after saying why, if it cannot run here.
file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
add_library(roundel_test_support STATIC
  fenced.c graph_reference.c packed.c product_reference.c random_graph.c support.c)
target_include_directories(roundel_test_support PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(roundel_test_support PUBLIC roundel_static Threads::Threads m)

foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE roundel_test_support)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
endforeach()

add_test(NAME test_api_fork COMMAND test_api_threads fork)
set_tests_properties(test_api_fork PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
if("${CMAKE_CROSSCOMPILING_EMULATOR}${CMAKE_TEST_LAUNCHER}" MATCHES qemu)
  set_tests_properties(test_api_fork PROPERTIES ENVIRONMENT UNDER_QEMU=1)
endif()

target_link_options(test_api_runner PRIVATE
  LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=aligned_alloc)

target_link_options(test_selftest PRIVATE
  LINKER:--wrap=rdl_round,--wrap=rdl_quantize,--wrap=rdl_optimizer_step,--wrap=rdl_matmul)

add_dependencies(test_unload roundel_shared)
target_compile_definitions(test_unload PRIVATE SHARED_LIBRARY="$<TARGET_FILE:roundel_shared>")
target_link_libraries(test_unload PRIVATE ${CMAKE_DL_LIBS})

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/check/CMakeLists.txt)
  add_subdirectory(check)
endif()
