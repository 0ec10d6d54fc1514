#include "sample_cache.h"

#include <string.h>

static void draw(float *values, size_t count, uint64_t *state) {
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(next_random(state) % 2001) / 1000 - 1;
}

void open_cache(const char *scheme, int64_t width, sample_cache *c) {
    uint64_t state = 5;
    c->scheme = parse_scheme(scheme);
    for (int i = 0; i < 2; i++) {
        const int64_t shape[] = {BLOCKS, BATCH, KEY_HEADS, i ? RDL_CACHE_BLOCK : width,
                                 i ? width : RDL_CACHE_BLOCK};
        memcpy(c->shapes[i], shape, sizeof shape);
        draw(c->decoded[i], COUNT(c->decoded[i]), &state);
        const rdl_tensor x = {c->decoded[i], RDL_FLOAT32, 5, c->shapes[i], NULL};
        c->packed[i] = allocate_packed(c->scheme, &x, RDL_LAYOUT_NATIVE);
        EXPECT_OK(rdl_quantize(NULL, &x, &c->packed[i], NULL));
        EXPECT_OK(rdl_dequantize(NULL, &c->packed[i], &x));
    }
    memcpy(c->mean_shape, (int64_t[]){BATCH, KEY_HEADS, BLOCKS, width}, sizeof c->mean_shape);
    memcpy(c->row_shape, (int64_t[]){BATCH, KEY_HEADS, 1, width}, sizeof c->row_shape);
    draw(c->mean_values, COUNT(c->mean_values), &state);
    c->means = (rdl_tensor){c->mean_values, RDL_FLOAT32, 4, c->mean_shape, NULL};
    for (int i = 0; i < 3; i++) {
        draw(c->row_values[i], COUNT(c->row_values[i]), &state);
        c->rows[i] = (rdl_tensor){c->row_values[i], RDL_FLOAT32, 4, c->row_shape, NULL};
    }
    c->sinks[0] = 70;
    c->sinks[1] = PACKED;
    c->view = (rdl_packed_cache){
        sizeof c->view, &c->packed[0], &c->packed[1], &c->means,
        &c->rows[0],    &c->rows[1],   &c->rows[2],   {c->sinks, sizeof c->sinks}};
}

void close_cache(sample_cache *c) {
    free_packed(&c->packed[0]);
    free_packed(&c->packed[1]);
    rdl_scheme_free(c->scheme);
}
