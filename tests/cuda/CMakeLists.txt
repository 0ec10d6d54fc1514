# Each test_*.c runs on the real device if there is one, and on the emulator in every thread order.
if(NOT RDL_FATBIN)
  return()
endif()

enable_language(CXX)
# nvcc may be a wrapper, so it is asked where its headers are.
execute_process(COMMAND ${RDL_NVCC} --dryrun -E ${PROJECT_SOURCE_DIR}/src/cuda/kernels.cu ERROR_VARIABLE steps)
string(REGEX MATCH "INCLUDES=\"-I([^\"]+)" found "${steps}")
set(toolkit_headers ${CMAKE_MATCH_1})
add_library(cuda_emulator SHARED driver.cpp grid.cpp kernels.cpp)
target_compile_features(cuda_emulator PRIVATE cxx_std_20)
target_include_directories(cuda_emulator PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(cuda_emulator SYSTEM PRIVATE ${toolkit_headers})
# The shared source is C, with its compound literals and partial initializers.
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_DEFINITIONS __CUDACC__ COMPILE_OPTIONS
  "-O1;-fno-strict-aliasing;-Wno-pedantic;-Wno-unknown-pragmas;-Wno-missing-field-initializers;-Wno-deprecated-enum-enum-conversion")
set(emulator ${CMAKE_CURRENT_BINARY_DIR}/emulator)
set_target_properties(cuda_emulator PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${emulator})

option(RDL_REQUIRE_GPU "Fail, rather than skip, the tests that find no GPU" OFF)
add_custom_target(cuda_tests)
file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source} mirror.c)
  target_link_libraries(${name} PRIVATE roundel_test_support)
  add_dependencies(cuda_tests ${name})
  add_test(NAME ${name}_gpu COMMAND ${name})
  set_tests_properties(${name}_gpu PROPERTIES LABELS gpu TIMEOUT 300)
  if(NOT RDL_REQUIRE_GPU)
    set_tests_properties(${name}_gpu PROPERTIES SKIP_RETURN_CODE 77)
  endif()
  foreach(order forward reverse shuffled)
    add_test(NAME ${name}_${order} COMMAND ${name} ${order})
    set_tests_properties(${name}_${order} PROPERTIES LABELS emulated TIMEOUT 300
      ENVIRONMENT "LD_LIBRARY_PATH=${emulator};EMULATOR_ORDER=${order}")
  endforeach()
endforeach()

add_executable(cuda_faults faults.c)
target_link_libraries(cuda_faults PRIVATE roundel_scarce ${CMAKE_DL_LIBS})
add_test(NAME cuda_faults COMMAND cuda_faults)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(with_barriers random.cuh search.cuh transform.cuh)
list(TRANSFORM with_barriers PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)
add_test(NAME cuda_barriers
  COMMAND sh ${here}/check_barriers.sh $<TARGET_FILE:test_cuda_transform> ${with_barriers})
set_tests_properties(cuda_faults cuda_barriers PROPERTIES LABELS emulated TIMEOUT 300
  ENVIRONMENT LD_LIBRARY_PATH=${emulator})

add_test(NAME cuda_compiled COMMAND sh ${here}/check_compiled.sh ${RDL_NVCC_KEPT})
add_test(NAME cuda_without_nvcc COMMAND sh ${here}/check_without_nvcc.sh ${CMAKE_COMMAND}
  ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/without_nvcc
  -G ${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM})
set_tests_properties(cuda_compiled cuda_without_nvcc PROPERTIES LABELS build)
