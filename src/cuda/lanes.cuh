/* src/math and the stages of src/kernels, on one lane of each width: `narrow` and `wide`. */
#ifndef RDL_CUDA_LANES_CUH
#define RDL_CUDA_LANES_CUH

#include <float.h>
#include <math.h>
#include <string.h>

#define restrict __restrict__
#define _Alignas alignas
#define DEVICE static __device__ __forceinline__

#include "cuda/jobs.h"
#include "format/codebook.h"

namespace wide {
#define LANE_BITS 64
#include "lanes/scalar.h"

#include "cuda/values.cuh"
#include "kernels/scale/offsets.h"
#include "math/square.h"
} // namespace wide

#undef LANE_BITS
#undef REAL_MAN
#undef RDL_LANES_LANES_H
#undef RDL_LANES_LOOKUP_H
#undef RDL_LANES_SCALAR_H
#undef RDL_MATH_CAST_H
#undef RDL_MATH_CODEBOOK_ELEMENT_H
#undef RDL_MATH_COMMON_H
#undef RDL_MATH_DTYPE_H
#undef RDL_MATH_FLOAT_ELEMENT_H
#undef RDL_MATH_INTEGER_ELEMENT_H
#undef RDL_MATH_ROUNDING_H
#undef RDL_MATH_SUBNORMAL_H
#undef RDL_KERNELS_CAST_CHUNK_H
#undef RDL_KERNELS_CAST_CODEBOOK_H
#undef RDL_KERNELS_CAST_SPAN_H

namespace narrow {
#define LANE_BITS 32
#include "lanes/scalar.h"

#include "cuda/values.cuh"
#include "math/philox.h"
} // namespace narrow

#endif
