/* Quantizing weights for the least error in their layer's outputs. docs/reference/calibration.md
 * has the method. */
#ifndef ROUNDEL_FIT_H
#define ROUNDEL_FIT_H

#include <roundel/quantized.h>

#define RDL_MAX_FIT_COLUMNS 262144
#define RDL_LONGEST_FED_GROUP 128

/* K is the length of the last axis, and e a row's error. NULL means all zeros, which minimises the
 * sum of e^2. The arrays are aligned to their types. */
typedef struct rdl_fit_options {
    size_t struct_size;
    /* K numbers, finite and not negative, to minimise the sum of importance[k] * e[k]^2. */
    const float *importance;
    /* Or, to minimise e H e', the upper triangular U, row-major K by K, for which U'U is H with its
     * rows and columns in `order`. Its diagonal is positive, and nothing below that is read. */
    const float *factor;
    /* With `factor`: each of the K columns once, or NULL for 0, 1, 2 and so on. They are rounded
     * from the last to the first. Where this keeps together the columns of each group, and those
     * are at most RDL_LONGEST_FED_GROUP, a group's scale is searched when its turn comes. Otherwise
     * all scales are searched beforehand. */
    const int64_t *order;
    bool keep_scales; /* As in rdl_round_options. */
} rdl_fit_options;

/* Fills `quantized` as rdl_quantize() does, but with searched scales, zero points and offsets, and
 * under `factor` with each column's error fed into those that are still to be rounded. `x` is
 * float32 and finite. The scheme rounds to nearest, and its element's values are float32 numbers.
 * The bytes are the same on every backend and any number of threads. A failure writes nothing. */
RDL_API rdl_status rdl_fit(rdl_context *context, const rdl_tensor *x,
                           const rdl_quantized *quantized, const rdl_fit_options *options);

#endif
