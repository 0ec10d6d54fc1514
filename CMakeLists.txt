cmake_minimum_required(VERSION 3.21...3.31)

set(version_header ${CMAKE_CURRENT_SOURCE_DIR}/include/roundel/status.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_header})
file(STRINGS ${version_header} version_line REGEX "^#define RDL_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")

project(roundel VERSION ${version} LANGUAGES C
        DESCRIPTION "Round tensors to narrow number formats and store them packed")

option(RDL_WERROR "Treat warnings as errors" OFF)
option(RDL_TESTS "Build the C tests" OFF)
option(RDL_PYTHON "Build the Python extension" OFF)
option(RDL_SIMDE "Also test the AVX-512 and VNNI kernels on SIMDe" OFF)
option(RDL_VECTORS "Build the vector backends beside the scalar one" ON)
option(RDL_FUZZ "Also build the fuzz targets, which need Clang and RDL_SANITIZE" OFF)
set(RDL_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Flags.cmake)
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.c)

# The files src/kernels/isa/NAME_*.c, built only for their processor. They alone get the flags, so the
# rest runs anywhere.
function(instruction_set name target flags)
  file(GLOB kernels CONFIGURE_DEPENDS src/kernels/isa/${name}_*.c)
  if(RDL_VECTORS AND ${target})
    string(TOUPPER ${name} upper)
    add_compile_definitions(RDL_HAVE_${upper})
    set_property(SOURCE ${kernels} PROPERTY COMPILE_OPTIONS ${flags})
  else()
    list(REMOVE_ITEM sources ${kernels})
    set(sources ${sources} PARENT_SCOPE)
  endif()
endfunction()

# What one of those files needs besides, such as for an optional feature of the processor.
function(kernel_flags file flags)
  set_property(SOURCE src/kernels/isa/${file}.c APPEND PROPERTY COMPILE_OPTIONS ${flags})
endfunction()

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" RDL_TARGET_X86_64)
check_symbol_exists(__aarch64__ "" RDL_TARGET_AARCH64)
instruction_set(avx2 RDL_TARGET_X86_64 "-mavx2;-mfma;-mf16c")
instruction_set(avx512 RDL_TARGET_X86_64 "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mfma;-mf16c")
instruction_set(neon RDL_TARGET_AARCH64 "")
kernel_flags(avx2_matmul_dot -mavxvnni)
kernel_flags(avx512_matmul_dot -mavx512vnni)
kernel_flags(avx512_bfloat16 -mavx512bf16)
# On Arm, gcc orders instructions before it allocates registers, and then spills a tile's sums.
set(unscheduled -fno-schedule-insns -Wno-ignored-optimization-argument)
kernel_flags(neon_floats "${unscheduled}")
kernel_flags(neon_matmul "${unscheduled}")
kernel_flags(neon_matmul_dot "-march=armv8.2-a+dotprod;${unscheduled}")
kernel_flags(neon_matmul_i8mm "-march=armv8.2-a+dotprod+i8mm;${unscheduled}")

include(cmake/Cuda.cmake)

# The fuzzer steers by the code that checks and plans. Counting in the kernels would only slow them.
if(RDL_FUZZ)
  set(steering ${sources})
  list(FILTER steering EXCLUDE REGEX "/src/kernels/isa/")
  set_property(SOURCE ${steering} APPEND PROPERTY COMPILE_OPTIONS
    -fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp,stack-depth)
endif()

add_library(roundel_objects OBJECT ${sources})
target_include_directories(roundel_objects PRIVATE include src)
target_link_libraries(roundel_objects PRIVATE Threads::Threads)

add_library(roundel_shared SHARED $<TARGET_OBJECTS:roundel_objects>)
add_library(roundel_static STATIC $<TARGET_OBJECTS:roundel_objects>)
add_library(roundel::roundel ALIAS roundel_shared)
add_library(roundel::static ALIAS roundel_static)
set_target_properties(roundel_shared PROPERTIES
  EXPORT_NAME roundel VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(roundel_static PROPERTIES EXPORT_NAME static)
foreach(library roundel_shared roundel_static)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME roundel)
  target_link_libraries(${library} PRIVATE Threads::Threads m ${CMAKE_DL_LIBS})
  target_include_directories(${library} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()

# A wheel holds only the extension, which has the static library inside it.
if(SKBUILD)
  set_target_properties(roundel_shared PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  include(cmake/Install.cmake)
endif()

if(RDL_PYTHON)
  add_subdirectory(python)
endif()

if(RDL_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
  add_subdirectory(tests/cuda)
  if(RDL_FUZZ)
    add_subdirectory(tests/fuzz)
  endif()
  if(RDL_SIMDE)
    add_subdirectory(tests/simde)
  endif()
endif()
