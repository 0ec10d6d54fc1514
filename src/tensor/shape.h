/* Checking shapes, and writing shapes and indices into messages. */
#ifndef RDL_TENSOR_SHAPE_H
#define RDL_TENSOR_SHAPE_H

#include <roundel/tensor.h>

typedef struct rdl_shape {
    int rank;
    const int64_t *sizes;
} rdl_shape;

typedef struct rdl_shape_text {
    char text[96];
} rdl_shape_text;

/* Checks the shape of the argument called `name`, and counts its values. */
rdl_status rdl_shape_count(const char *name, rdl_shape shape, int64_t *count);

rdl_status rdl_shape_match(const char *name, rdl_shape shape, const char *other_name,
                           rdl_shape other);

/* "[2, 3]", cut short if it is long. */
rdl_shape_text rdl_shape_print(rdl_shape shape);

/* The same for the position of row-major index `index`. */
rdl_shape_text rdl_shape_print_index(rdl_shape shape, int64_t index);

/* A 0-d tensor is one row of one value. */
static inline int64_t rdl_shape_width(rdl_shape shape) {
    return shape.rank == 0 ? 1 : shape.sizes[shape.rank - 1];
}

static inline int64_t rdl_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#endif
