/* Observers watch batches of a tensor, in constant memory, and choose the range that its int8 grid
 * is to hold. docs/reference/int8-formulas.md defines the methods. */
#ifndef ROUNDEL_OBSERVER_H
#define ROUNDEL_OBSERVER_H

#include <roundel/tensor.h>
#include <stdbool.h>

/* The least and the largest value that a tensor's grid is to hold. */
typedef struct rdl_range {
    float min, max;
} rdl_range;

/* While a call changes an observer, no other may use it. */
typedef struct rdl_observer rdl_observer;

typedef enum rdl_observer_method {
    RDL_OBSERVE_MINMAX = 0,
    RDL_OBSERVE_MOVING_AVERAGE = 1, /* Of each batch's extremes. */
    RDL_OBSERVE_PERCENTILE = 2,     /* Of the magnitudes other than zero. */
    RDL_OBSERVE_MSE = 3,
    RDL_OBSERVE_KL = 4
} rdl_observer_method;

/* NULL means all zeros. */
typedef struct rdl_observer_options {
    size_t struct_size;
    rdl_observer_method method;
    double momentum;   /* A batch's least weight in a moving average, in (0, 1]. Default: 0.01. */
    double percentile; /* In (0, 100]. Default: 99.999. */
} rdl_observer_options;

/* "minmax", "moving_average", "percentile", "mse" or "kl"; NULL past the last. */
RDL_API const char *rdl_observer_method_name(rdl_observer_method method);

/* Free every observer with rdl_observer_free(), which ignores NULL. */
RDL_API rdl_status rdl_observer_create(const rdl_observer_options *options,
                                       rdl_observer **observer);
RDL_API void rdl_observer_free(rdl_observer *observer);

/* Takes in one batch, as float32; an empty one changes nothing. Fails with RDL_UNREPRESENTABLE,
 * leaving the observer as it was, if a value is NaN, infinite or too large for float32. */
RDL_API rdl_status rdl_observer_observe(rdl_context *context, rdl_observer *observer,
                                        const rdl_tensor *x);

/* The range for a grid of 0..255 if `is_unsigned`, else of -127..127. Fails if no value was seen.
 */
RDL_API rdl_status rdl_observer_range(const rdl_observer *observer, bool is_unsigned,
                                      rdl_range *range);

/* Adds what `other`, which has the same options, saw. The result is that of one observer that saw
 * everything; but moving averages are averaged, weighted by their numbers of batches. */
RDL_API rdl_status rdl_observer_merge(rdl_observer *observer, const rdl_observer *other);

/* The options and the state as bytes, the same on every machine. Sets `*size`, which depends only
 * on the method; unless `bytes` is NULL, also fills it, which takes a `capacity` of at least that.
 */
RDL_API rdl_status rdl_observer_save(const rdl_observer *observer, void *bytes, size_t capacity,
                                     size_t *size);

/* Checks everything, so any bytes are safe to load. */
RDL_API rdl_status rdl_observer_load(const void *bytes, size_t size, rdl_observer **observer);

#endif
