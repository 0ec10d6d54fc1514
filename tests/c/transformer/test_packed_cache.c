/* A layer on an rdl_packed_cache: beside the floats that it stands for, and on every backend. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/matmul/matmul.h"
#include "sample_cache.h"
#include "sample_layer.h"

enum { MOST_TOKENS = 9 };

/* By the header's formula. `which` is 0 for a key and 1 for a value. */
static float entry(const sample_cache *c, int which, int64_t head, int64_t token, int64_t channel) {
    const int64_t width = c->row_shape[3], order = width & -width, at = head * width + channel;
    if (token == c->sinks[head / KEY_HEADS]) return c->row_values[1 + which][at];
    const int64_t block = token / RDL_CACHE_BLOCK, place = token % RDL_CACHE_BLOCK;
    const float *matrix = c->decoded[which] + (block * HEADS + head) * RDL_CACHE_BLOCK * width;
    double sum = 0;
    for (int64_t i = 0; i < order; i++) {
        const int64_t from = channel - channel % order + i;
        const double x = matrix[which ? place * width + from : from * RDL_CACHE_BLOCK + place];
        sum += __builtin_parityll((uint64_t)(i & channel)) ? -x : x;
    }
    sum /= sqrt((double)order);
    if (which) return (float)sum;
    return (float)(c->mean_values[(head * BLOCKS + block) * width + channel] +
                   c->row_values[0][at] * sum);
}

static void run_on_floats(const sample_layer *s, const sample_cache *c) {
    static float floats[2][HEADS * (PACKED + MOST_TOKENS) * MOST_WIDTH];
    const int64_t width = s->sizes.head_width, length = PACKED + s->sizes.tokens;
    const int64_t shape[] = {BATCH, KEY_HEADS, length, width};
    for (int which = 0; which < 2; which++) {
        for (int64_t i = 0; i < HEADS * length * width; i++) {
            if (i / width % length < PACKED)
                floats[which][i] =
                    entry(c, which, i / width / length, i / width % length, i % width);
        }
    }
    rdl_transformer_step step = s->step;
    step.keys = &(rdl_tensor){floats[0], RDL_FLOAT32, 4, shape, NULL};
    step.values = &(rdl_tensor){floats[1], RDL_FLOAT32, 4, shape, NULL};
    step.position = PACKED;
    EXPECT_OK(rdl_transformer_layer_run(NULL, &s->layer, &step));
}

static sample_cache cache;

static void check_formula(const char *scheme, int64_t width, int64_t tokens, bool masked) {
    static uint8_t mask[BATCH * MOST_TOKENS * (PACKED + MOST_TOKENS)];
    static float wanted[BATCH * MOST_TOKENS * 32], first[COUNT(wanted)];
    sample_layer s;
    open_layer((layer_sizes){BATCH, tokens, 32, 6, KEY_HEADS, width, 32}, "q8_0", "int16:group=row",
               false, &s);
    open_cache(scheme, width, &cache);
    const int64_t length = PACKED + tokens, count = BATCH * tokens * 32;
    uint64_t state = 3;
    for (int64_t i = 0; i < BATCH * tokens * length; i++) /* One sequence ends within a block. */
        mask[i] = next_random(&state) % 3 > 0 && (i >= tokens * length || i % length < 100);
    if (masked) s.step.mask = (rdl_buffer){mask, (size_t)(BATCH * tokens * length)};
    run_on_floats(&s, &cache);
    memcpy(wanted, s.out.data, (size_t)count * sizeof(float));
    s.step.packed = &cache.view;
    for (size_t set = 0; rdl_kernel_set_at(set); set++) {
        rdl_context *context = create_context_for(set, (rdl_context_options){.num_threads = 3});
        EXPECT_OK(rdl_transformer_layer_run(context, &s.layer, &s.step));
        if (set == 0) memcpy(first, s.out.data, (size_t)count * sizeof(float));
        EXPECT(same_bytes(first, s.out.data, (size_t)count * sizeof(float)));
        rdl_context_free(context);
    }
    /* The values are near 1, and sums in another order can move a 16-bit activation by a step. */
    for (int64_t i = 0; i < count; i++)
        EXPECT(fabsf(first[i] - wanted[i]) < 2e-4F);
    close_cache(&cache);
    close_layer(&s);
}

static void check_decoding(const char *scheme, int64_t width) {
    static float out[2][HEADS * PACKED * (MOST_WIDTH + 1)], first[2][COUNT(out[0])];
    open_cache(scheme, width, &cache);
    const int64_t shape[] = {BATCH, KEY_HEADS, PACKED, width}, row = 4 * (width + 1);
    const int64_t gapped[] = {KEY_HEADS * PACKED * row, PACKED * row, row, 4};
    for (size_t set = 0; rdl_kernel_set_at(set); set++) {
        rdl_context *context = create_context_for(set, (rdl_context_options){.num_threads = 3});
        memset(out, UNTOUCHED, sizeof out);
        EXPECT_OK(rdl_packed_cache_decode(context, &cache.view,
                                          &(rdl_tensor){out[0], RDL_FLOAT32, 4, shape, NULL},
                                          &(rdl_tensor){out[1], RDL_FLOAT32, 4, shape, gapped}));
        if (set == 0) memcpy(first, out, sizeof out);
        EXPECT(same_bytes(first, out, sizeof out));
        rdl_context_free(context);
    }
    /* The values are near 1, and have passed up to nine float32 roundings. */
    for (int which = 0; which < 2; which++) {
        for (int64_t i = 0; i < HEADS * PACKED * width; i++) {
            const float wanted =
                entry(&cache, which, i / width / PACKED, i / width % PACKED, i % width);
            EXPECT(fabsf(out[which][i + which * (i / width)] - wanted) < 2e-6F);
        }
    }
    close_cache(&cache);
}

/* `change` edits copies of the cache and the step. */
#define REFUSED(part, change)                                                                      \
    do {                                                                                           \
        rdl_packed_cache packed = cache.view;                                                      \
        rdl_transformer_step step = s.step;                                                        \
        step.packed = &packed;                                                                     \
        (change);                                                                                  \
        EXPECT_INVALID(rdl_transformer_layer_run(NULL, &s.layer, &step), part);                    \
    } while (0)

static void check_refusals(void) {
    sample_layer s;
    open_layer((layer_sizes){BATCH, 1, 32, 2, KEY_HEADS, 32, 32}, "q8_0", NULL, false, &s);
    open_cache("q8_0", 32, &cache);
    REFUSED("struct_size", packed.struct_size = 0);
    REFUSED("packed values must not be NULL", packed.values = NULL);
    REFUSED("packed keys has shape", packed.keys = packed.values);
    REFUSED("packed values has shape", packed.values = packed.keys);
    REFUSED("key_means has shape", packed.key_means = packed.key_scales);
    REFUSED("sink_keys must not be NULL", packed.sink_keys = NULL);
    REFUSED("values overlaps sink_values", packed.sink_values = &s.values);
    REFUSED("sinks has 8 bytes", packed.sinks.size = 8);
    REFUSED("1 by 193", (step.mask = (rdl_buffer){s.x.data, 1}));
    EXPECT_INVALID(rdl_packed_cache_decode(NULL, NULL, &s.keys, &s.values), "NULL");
    EXPECT_INVALID(rdl_packed_cache_decode(NULL, &cache.view, &s.keys, &s.values), "the 192");
    close_cache(&cache);
    close_layer(&s);
}

int main(void) {
    static const char *const schemes[] = {"q8_0", "q4_0", "int8:group=row", "q4_1", "nvfp4"};
    for (size_t i = 0; i < COUNT(schemes); i++) {
        check_decoding(schemes[i], i % 2 ? 48 : 64);
        check_formula(schemes[i], 64, 1, i % 2);
        check_formula(schemes[i], 96, 2, i % 2 == 0);
        check_formula(schemes[i], 48, MOST_TOKENS, i % 2);
    }
    check_refusals();
    return 0;
}
