# Compiles the CUDA kernels into a fatbin, which src/cuda/fatbin.c embeds. Nothing links to CUDA.

set(RDL_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for if nvcc 12 or later is found")
set(RDL_CUDA_ARCHITECTURES "75;80;90" CACHE STRING "Get machine code; the last also gets PTX, for later GPUs")
if(NOT RDL_CUDA)
  return()
endif()

find_program(RDL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(release 0)
if(RDL_NVCC)
  execute_process(COMMAND ${RDL_NVCC} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(banner MATCHES "release ([0-9]+)")
    set(release ${CMAKE_MATCH_1})
  endif()
endif()
if(release LESS 12 OR NOT CMAKE_SYSTEM_NAME STREQUAL Linux OR (CMAKE_CROSSCOMPILING AND RDL_CUDA STREQUAL AUTO))
  if(NOT RDL_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "RDL_CUDA=${RDL_CUDA} needs Linux and nvcc 12 or later; set RDL_NVCC to its path")
  endif()
  return()
endif()

# As on the processor, nothing is fused, flushed or estimated.
set(RDL_NVCC_FLAGS -std=c++20 --fmad=false --ftz=false --prec-div=true --prec-sqrt=true
  -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
if(RDL_WERROR)
  list(APPEND RDL_NVCC_FLAGS -Werror=all-warnings -Xptxas=--warn-on-spills)
endif()
foreach(architecture ${RDL_CUDA_ARCHITECTURES})
  list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET RDL_CUDA_ARCHITECTURES -1 last)

set(RDL_FATBIN ${PROJECT_BINARY_DIR}/kernels.fatbin)
# The tests read the PTX and the assembler's report, which are kept here.
set(RDL_NVCC_KEPT ${PROJECT_BINARY_DIR}/nvcc)
add_custom_command(OUTPUT ${RDL_FATBIN}
  COMMAND sh ${PROJECT_SOURCE_DIR}/cmake/keep_nvcc.sh ${RDL_NVCC_KEPT} ${RDL_NVCC} ${RDL_NVCC_FLAGS}
    ${targets} -gencode=arch=compute_${last},code=compute_${last}
    --threads 0 -Xfatbin=-compress-all -MD -MF ${RDL_FATBIN}.d -fatbin -o ${RDL_FATBIN}
    ${PROJECT_SOURCE_DIR}/src/cuda/kernels.cu
  DEPENDS src/cuda/kernels.cu DEPFILE ${RDL_FATBIN}.d VERBATIM)
set_source_files_properties(src/cuda/fatbin.c PROPERTIES
  COMPILE_DEFINITIONS RDL_FATBIN="${RDL_FATBIN}" OBJECT_DEPENDS ${RDL_FATBIN})
