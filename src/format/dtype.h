/* Facts about the tensor dtypes. */
#ifndef RDL_FORMAT_DTYPE_H
#define RDL_FORMAT_DTYPE_H

#include <float.h>
#include <roundel/tensor.h>

#include "core/inline.h"

RDL_INLINE int64_t rdl_dtype_size(rdl_dtype dtype) {
    if (dtype == RDL_FLOAT32) return 4;
    return dtype == RDL_FLOAT64 ? 8 : 2;
}

static inline const char *rdl_dtype_name(rdl_dtype dtype) {
    static const char *const names[] = {"float32", "float64", "float16", "bfloat16"};
    return names[dtype];
}

RDL_INLINE double rdl_dtype_max(rdl_dtype dtype) {
    if (dtype == RDL_FLOAT32) return FLT_MAX;
    if (dtype == RDL_FLOAT64) return DBL_MAX;
    return dtype == RDL_FLOAT16 ? 65504.0 : 0x1.FEp127;
}

#endif
