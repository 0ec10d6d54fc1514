#include "tensor/shape.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>

#include "core/status.h"

rdl_status rdl_shape_count(const char *name, rdl_shape shape, int64_t *count) {
    if (shape.rank < 0 || shape.rank > RDL_MAX_RANK) {
        return RDL_INVALID("%s has rank %d; it must be 0..%d", name, shape.rank, RDL_MAX_RANK);
    }
    if (shape.rank > 0 && !shape.sizes) {
        return RDL_INVALID("%s has rank %d, so its shape must not be NULL", name, shape.rank);
    }
    /* An empty tensor still has groups, so the limit holds for its other sizes. */
    int64_t product = 1;
    bool empty = false;
    for (int axis = 0; axis < shape.rank; axis++) {
        const int64_t size = shape.sizes[axis];
        if (size < 0) {
            return RDL_INVALID("%s has shape %s; no size may be negative", name,
                               rdl_shape_print(shape).text);
        }
        empty |= size == 0;
        if (size > 0 && (__builtin_mul_overflow(product, size, &product) || product >> 56 != 0)) {
            return RDL_INVALID("%s has shape %s; a tensor must hold fewer than 2^56 values", name,
                               rdl_shape_print(shape).text);
        }
    }
    *count = empty ? 0 : product;
    return RDL_OK;
}

rdl_status rdl_shape_match(const char *name, rdl_shape shape, const char *other_name,
                           rdl_shape other) {
    bool same = shape.rank == other.rank;
    for (int axis = 0; same && axis < shape.rank; axis++) {
        same = shape.sizes[axis] == other.sizes[axis];
    }
    if (same) return RDL_OK;
    return RDL_INVALID("%s has shape %s; it must have the shape of %s, %s", name,
                       rdl_shape_print(shape).text, other_name, rdl_shape_print(other).text);
}

rdl_shape_text rdl_shape_print(rdl_shape shape) {
    enum { LONGEST_END = sizeof ", -9223372036854775808, ...]" };
    rdl_shape_text out = {"["};
    size_t used = 1;
    int axis = 0;
    for (; axis < shape.rank && used + LONGEST_END <= sizeof out.text; axis++) {
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64,
                                 axis > 0 ? ", " : "", shape.sizes[axis]);
    }
    snprintf(out.text + used, sizeof out.text - used, "%s", axis < shape.rank ? ", ...]" : "]");
    return out;
}

rdl_shape_text rdl_shape_print_index(rdl_shape shape, int64_t index) {
    int64_t position[RDL_MAX_RANK] = {0};
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        position[axis] = index % shape.sizes[axis];
        index /= shape.sizes[axis];
    }
    return rdl_shape_print((rdl_shape){shape.rank, position});
}
