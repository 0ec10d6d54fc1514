#include "packed.h"

#include <stdlib.h>
#include <string.h>

static void allocate(rdl_buffer *buffer) {
    if (buffer->size == 0) return;
    buffer->data = malloc(buffer->size);
    EXPECT(buffer->data != NULL);
    memset(buffer->data, UNTOUCHED, buffer->size);
}

rdl_quantized allocate_packed(const rdl_scheme *scheme, const rdl_tensor *x, rdl_layout layout) {
    rdl_quantized packed = {.struct_size = sizeof packed,
                            .scheme = scheme,
                            .layout = layout,
                            .rank = x->rank,
                            .shape = x->shape};
    EXPECT_OK(rdl_quantized_sizes(&packed));
    allocate(&packed.codes);
    allocate(&packed.scales);
    allocate(&packed.zero_points);
    allocate(&packed.outer_scales);
    allocate(&packed.offsets);
    allocate(&packed.outer_offsets);
    return packed;
}

void free_packed(rdl_quantized *packed) {
    free(packed->codes.data);
    free(packed->scales.data);
    free(packed->zero_points.data);
    free(packed->outer_scales.data);
    free(packed->offsets.data);
    free(packed->outer_offsets.data);
}

static bool same_buffer(rdl_buffer a, rdl_buffer b) {
    return a.size == b.size && same_bytes(a.data, b.data, a.size);
}

bool same_packed(const rdl_quantized *a, const rdl_quantized *b) {
    return same_buffer(a->codes, b->codes) && same_buffer(a->scales, b->scales) &&
           same_buffer(a->zero_points, b->zero_points) &&
           same_buffer(a->outer_scales, b->outer_scales) && same_buffer(a->offsets, b->offsets) &&
           same_buffer(a->outer_offsets, b->outer_offsets);
}

bool is_untouched(const void *data, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (((const unsigned char *)data)[i] != UNTOUCHED) return false;
    }
    return true;
}

bool is_packed_untouched(const rdl_quantized *packed) {
    return is_untouched(packed->codes.data, packed->codes.size) &&
           is_untouched(packed->scales.data, packed->scales.size) &&
           is_untouched(packed->zero_points.data, packed->zero_points.size) &&
           is_untouched(packed->outer_scales.data, packed->outer_scales.size) &&
           is_untouched(packed->offsets.data, packed->offsets.size) &&
           is_untouched(packed->outer_offsets.data, packed->outer_offsets.size);
}
