#include "graph/stream.h"

#include <string.h>

#include "core/status.h"

/* Between the machine's byte order and little-endian, in either direction. */
static void copy_numbers(uint8_t *to, const uint8_t *from, size_t count, size_t size) {
    const uint16_t one = 1;
    if (*(const uint8_t *)&one == 1) {
        memcpy(to, from, count * size);
        return;
    }
    for (size_t i = 0; i < count * size; i++)
        to[i] = from[i ^ (size - 1)];
}

static bool has_space(rdl_stream *s, size_t count, size_t size) {
    if (s->status == RDL_OK && count > (s->size - s->used) / size)
        s->status = RDL_INVALID("it runs past the end of the model");
    return s->status == RDL_OK;
}

void rdl_stream_numbers(rdl_stream *s, void *values, size_t count, size_t size) {
    if (count == 0 || !has_space(s, count, size)) return;
    if (s->source) copy_numbers(values, s->source + s->used, count, size);
    if (s->target) copy_numbers(s->target + s->used, values, count, size);
    s->used += count * size;
}

const void *rdl_stream_array(rdl_stream *s, const void *values, size_t count, size_t size) {
    if (!has_space(s, count, size)) return NULL;
    void *own = s->source ? rdl_heap_take(&s->heap, count + 1, size) : (void *)values;
    if (s->source && !own) s->status = RDL_OUT_OF_MEMORY;
    if (own) rdl_stream_numbers(s, own, count, size);
    return own;
}

const int8_t *rdl_stream_weight_codes(rdl_stream *s, size_t count) {
    if (!has_space(s, count, 1)) return NULL;
    if (s->target) rdl_weight_panels_read(s->panels, (int8_t *)s->target + s->used);
    s->used += count;
    return s->source ? (const int8_t *)s->source + s->used - count : NULL;
}
