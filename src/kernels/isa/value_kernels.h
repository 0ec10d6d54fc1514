/* Every kernel of kernels/kernels.h for the lanes in use. A backend's translation unit includes
 * this once. */
#ifndef RDL_KERNELS_ISA_VALUE_KERNELS_H
#define RDL_KERNELS_ISA_VALUE_KERNELS_H

#include "kernels/cast/cast.h"
#include "kernels/reduce/measure.h"

#define VALUE_KERNELS(encoder, decoder)                                                            \
    {                                                                                              \
        .lanes = LANES, .real_size = sizeof(real), .round = kernel_round, .encode = (encoder),     \
        .decode = (decoder), .clips = kernel_clips, .accumulate = kernel_accumulate,               \
        .fence = kernel_fence, .measure = kernel_measure, .merge = kernel_merge,                   \
        .spread = kernel_spread, .find = kernel_find                                               \
    }

#if LANE_BITS == 32

#include "kernels/accumulate/narrow.h"
#include "kernels/cast/random.h"
#include "kernels/cast/short_float.h"
#include "kernels/optimizer/fused.h"
#include "kernels/scale/short_scale.h"

#define ALL_KERNELS                                                                                \
    {                                                                                              \
        .values = VALUE_KERNELS(kernel_encode_or_shortcut, kernel_decode_or_shortcut),             \
        .only.random = kernel_random, .only.digits = kernel_digits,                                \
        .only.shift_random = kernel_shift_random, .only.update_fused = kernel_update_fused,        \
        .only.update = kernel_update, .only.short_compute = kernel_short_compute,                  \
        .only.short_decode = kernel_short_decode                                                   \
    }

#else

#include "kernels/accumulate/wide.h"
#include "kernels/cast/pack.h"
#include "kernels/reduce/compare.h"
#include "kernels/reduce/errors.h"
#include "kernels/reduce/squares.h"
#include "kernels/scale/batches.h"

#define ALL_KERNELS                                                                                \
    {                                                                                              \
        .values = VALUE_KERNELS(kernel_encode, kernel_decode),                                     \
        .only.compute_scales = kernel_compute_scales, .only.raw_scales = kernel_raw_scales,        \
        .only.decode_scales = kernel_decode_scales, .only.encode_scales = kernel_encode_scales,    \
        .only.given_scales = kernel_given_scales, .only.compute_offsets = kernel_compute_offsets,  \
        .only.raw_offsets = kernel_raw_offsets, .only.decode_offsets = kernel_decode_offsets,      \
        .only.encode_offsets = kernel_encode_offsets, .only.pack = kernel_pack,                    \
        .only.unpack = kernel_unpack, .only.pack_high_first = kernel_pack_high_first,              \
        .only.unpack_high_first = kernel_unpack_high_first, .only.sum = kernel_sum,                \
        .only.compare = kernel_compare, .only.run_errors = kernel_run_errors,                      \
        .only.squares = kernel_squares                                                             \
    }

#endif
#endif
