/* A checked tensor, read and written by row-major index. Kernels see only dense memory: a strided
 * tensor passes through a staging buffer that stays in cache. */
#ifndef RDL_TENSOR_VIEW_H
#define RDL_TENSOR_VIEW_H

#include <stdbool.h>

#include "tensor/shape.h"

/* The values in a staging buffer. */
enum { RDL_STAGED = 65536 };

enum { RDL_UNCACHED_BYTES = 16 << 20 };

/* The addresses [begin, end). */
typedef struct rdl_extent {
    uintptr_t begin, end;
} rdl_extent;

typedef struct rdl_view {
    char *data;
    rdl_dtype dtype;
    int64_t size; /* Of a value. */
    int64_t count;
    rdl_shape shape; /* The caller's, unless `reordered`. */
    rdl_extent extent;
    bool dense;
    bool reordered; /* Dense only because rdl_reorder() takes its matrices transposed. */
    int rank;       /* With axes of size 1 dropped, and neighbours joined where strides allow. */
    int64_t sizes[RDL_MAX_RANK], strides[RDL_MAX_RANK];
    /* If it is not dense, it is copied as matrices of `height` rows of `width` values. The rows
     * are `row_stride` apart, the finest stride but for the last. */
    int64_t height, width, row_stride;
} rdl_view;

rdl_status rdl_view_input(const char *name, const rdl_tensor *tensor, rdl_view *view);
rdl_status rdl_view_output(const char *name, const rdl_tensor *tensor, rdl_view *view);

/* Whether the view is dense in some order of its axes. */
bool rdl_view_is_gapless(const rdl_view *view);

/* Whether two views of one shape and dtype arrange their values alike. */
bool rdl_view_same_strides(const rdl_view *a, const rdl_view *b);

static inline rdl_extent rdl_extent_of(const void *data, size_t size) {
    return (rdl_extent){(uintptr_t)data, (uintptr_t)data + size};
}

static inline bool rdl_extents_overlap(rdl_extent a, rdl_extent b) {
    return a.begin < b.end && b.begin < a.end && a.begin != a.end && b.begin != b.end;
}

/* Where values [begin, end) are as dense memory: in place, or copied to `staging`. */
const char *rdl_view_read(const rdl_view *view, int64_t begin, int64_t end, char *staging);

/* Where to put the values from `begin`. Follow it with rdl_view_write(). */
static inline char *rdl_view_target(const rdl_view *view, int64_t begin, char *staging) {
    return view->dense ? view->data + begin * view->size : staging;
}

void rdl_view_write(const rdl_view *view, int64_t begin, int64_t end, char *staging);

/* `rows` slices of `length` values, whose indices start `step` apart from `begin`. */
typedef struct rdl_slices {
    int64_t begin, length, rows, step;
} rdl_slices;

/* Copies slices of a view that is not dense to `staging`, end to end, or back if `write`. */
void rdl_view_copy(const rdl_view *view, rdl_slices slices, char *staging, bool write);

/* Whether memory runs down the columns of the view's matrices. */
bool rdl_view_is_transposed(const rdl_view *view);

/* Whether it is dense, and too large for a cache to hold. */
static inline bool rdl_view_is_long(const rdl_view *view) {
    return view->dense && view->count * view->size >= RDL_UNCACHED_BYTES;
}

#endif
