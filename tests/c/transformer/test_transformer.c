/* rdl_transformer_layer_run: its formula, that its bits depend on nothing else, and its refusals.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/matmul/matmul.h"
#include "sample_layer.h"

enum { MOST_TOKENS = 70, MOST_WIDTH = 288 };

typedef double row[MOST_WIDTH];

static const layer_sizes cases[] = {
    {1, 1, 32, 1, 1, 16, 32}, {2, 9, 64, 6, 2, 48, 96}, {1, MOST_TOKENS, 32, 2, 2, 80, 32}};

static size_t bytes_of(const rdl_tensor *tensor) {
    size_t bytes = sizeof(float);
    for (int axis = 0; axis < tensor->rank; axis++)
        bytes *= (size_t)tensor->shape[axis];
    return bytes;
}

static void linear(const rdl_linear *layer, const double *x, double *out) {
    static float w[MOST_WIDTH * MOST_WIDTH];
    const int64_t *shape = layer->weights->shape;
    EXPECT_OK(rdl_dequantize(NULL, layer->weights, &(rdl_tensor){w, RDL_FLOAT32, 2, shape, NULL}));
    for (int64_t n = 0; n < shape[0]; n++) {
        out[n] = layer->bias ? ((const float *)layer->bias->data)[n] : 0;
        for (int64_t k = 0; k < shape[1]; k++)
            out[n] += x[k] * w[n * shape[1] + k];
    }
}

static void normalize(rdl_rms_norm norm, const double *x, int64_t count, double *out) {
    double squares = 0;
    for (int64_t i = 0; i < count; i++)
        squares += x[i] * x[i];
    for (int64_t i = 0; norm.weight && i < count; i++)
        out[i] = ((const float *)norm.weight->data)[i] * x[i] /
                 sqrt(squares / (double)count + norm.epsilon);
}

static void rotate(const sample_layer *s, rdl_rms_norm norm, int64_t token, int64_t heads,
                   double *x) {
    const int64_t width = s->sizes.head_width, half = width / 2;
    const float *cosines = (const float *)s->cos.data + token * width;
    const float *sines = (const float *)s->sin.data + token * width;
    for (; heads > 0; heads--, x += width) {
        normalize(norm, x, width, x);
        for (int64_t i = 0; i < half; i++) {
            const double a = x[i], b = x[half + i];
            x[i] = a * cosines[i] - b * sines[i];
            x[half + i] = b * cosines[half + i] + a * sines[half + i];
        }
    }
}

static void attend(const sample_layer *s, int64_t token, const double *query, row *keys,
                   row *values, double *out) {
    const layer_sizes z = s->sizes;
    const uint8_t *mask = s->step.mask.data;
    for (int64_t at = 0; at < z.heads * z.head_width; at++) {
        const int64_t head = at / z.head_width,
                      from = head / (z.heads / z.key_heads) * z.head_width;
        double sum = 0, total = 0;
        for (int64_t key = 0; key < z.tokens; key++) {
            if (mask ? !mask[token * z.tokens + key] : key > token % z.tokens) continue;
            double score = 0;
            for (int64_t i = 0; i < z.head_width; i++)
                score += query[head * z.head_width + i] * keys[key][from + i];
            total += exp(score * s->layer.scale);
            sum += exp(score * s->layer.scale) * values[key][from + at % z.head_width];
        }
        out[at] = total > 0 ? sum / total : 0;
    }
}

static void compare_sequence(const sample_layer *s, int64_t first) {
    static row hidden[MOST_TOKENS], queries[MOST_TOKENS], keys[MOST_TOKENS], values[MOST_TOKENS];
    const layer_sizes z = s->sizes;
    row a = {0}, b = {0}, c = {0};
    for (int64_t t = 0; t < z.tokens; t++) {
        for (int64_t i = 0; i < z.width; i++)
            hidden[t][i] = ((const float *)s->x.data)[(first + t) * z.width + i];
        normalize(s->layer.attention_norm, hidden[t], z.width, a);
        linear(&s->layer.query, a, queries[t]);
        linear(&s->layer.key, a, keys[t]);
        linear(&s->layer.value, a, values[t]);
        rotate(s, s->layer.query_norm, first + t, z.heads, queries[t]);
        rotate(s, s->layer.key_norm, first + t, z.key_heads, keys[t]);
    }
    for (int64_t t = 0; t < z.tokens; t++) {
        attend(s, first + t, queries[t], keys, values, a);
        linear(&s->layer.output, a, b);
        for (int64_t i = 0; i < z.width; i++)
            hidden[t][i] += b[i];
        normalize(s->layer.mlp_norm, hidden[t], z.width, a);
        linear(&s->layer.gate, a, b);
        linear(&s->layer.up, a, c);
        for (int64_t i = 0; i < z.mlp_width; i++)
            c[i] *= b[i] / (1 + exp(-b[i]));
        linear(&s->layer.down, c, a);
        /* The values are near 1, and have passed some hundreds of float32 roundings. */
        for (int64_t i = 0; i < z.width; i++)
            EXPECT(fabs(((const float *)s->out.data)[(first + t) * z.width + i] - hidden[t][i] -
                        a[i]) < 2e-5);
    }
}

static void check_formula(layer_sizes sizes, bool extras, bool masked) {
    static uint8_t mask[2 * MOST_TOKENS * MOST_TOKENS];
    sample_layer s;
    uint64_t state = 3;
    open_layer(sizes, "q8_0", NULL, extras, &s);
    const size_t size = (size_t)(sizes.batch * sizes.tokens * sizes.tokens);
    for (size_t i = 0; i < size; i++) /* The first token attends to nothing. */
        mask[i] = i >= (size_t)sizes.tokens && next_random(&state) % 3 == 0;
    if (masked) s.step.mask = (rdl_buffer){mask, size};
    EXPECT_OK(rdl_transformer_layer_run(NULL, &s.layer, &s.step));
    for (int64_t sequence = 0; sequence < sizes.batch; sequence++)
        compare_sequence(&s, sequence * sizes.tokens);
    close_layer(&s);
}

/* Tokens [first, first + count) of every sequence, as strided views. */
static void run_part(rdl_context *context, const sample_layer *s, int64_t first, int64_t count) {
    rdl_tensor parts[] = {s->x, s->cos, s->sin, s->out};
    int64_t shapes[4][3], strides[4][3];
    for (int i = 0; i < 4; i++) {
        const int64_t width = parts[i].shape[2];
        memcpy(shapes[i], (int64_t[]){s->sizes.batch, count, width}, sizeof *shapes);
        memcpy(strides[i], (int64_t[]){4 * s->sizes.tokens * width, 4 * width, 4}, sizeof *strides);
        parts[i] = (rdl_tensor){(float *)parts[i].data + first * width, RDL_FLOAT32, 3, shapes[i],
                                strides[i]};
    }
    const rdl_transformer_step step = {sizeof step, &parts[0],  &parts[1], &parts[2],
                                       &s->keys,    &s->values, first,     .out = &parts[3]};
    EXPECT_OK(rdl_transformer_layer_run(context, &s->layer, &step));
}

static void check_same_bits(layer_sizes sizes, rdl_dtype cache) {
    sample_layer s;
    open_layer(sizes, "q4_0", "int8:group=32", true, &s);
    s.keys.dtype = s.values.dtype = cache;
    const size_t size = bytes_of(&s.out);
    void *wanted = malloc(size);
    EXPECT(wanted != NULL);
    EXPECT_OK(rdl_transformer_layer_run(NULL, &s.layer, &s.step));
    memcpy(wanted, s.out.data, size);
    for (size_t set = 0; rdl_kernel_set_at(set); set++) {
        rdl_context *context = create_context_for(set, (rdl_context_options){.num_threads = 3});
        memset(s.out.data, UNTOUCHED, size);
        memset(s.keys.data, 0xFF, bytes_of(&s.keys));
        memset(s.values.data, 0xFF, bytes_of(&s.values));
        for (int64_t first = 0, count = 1; first < sizes.tokens;
             first += count, count = 3 * count + 1)
            run_part(context, &s, first, rdl_min(count, sizes.tokens - first));
        EXPECT(same_bytes(wanted, s.out.data, size));
        rdl_context_free(context);
    }
    free(wanted);
    close_layer(&s);
}

/* `change` edits copies of the layer and the step. */
#define REFUSED(part, change)                                                                      \
    do {                                                                                           \
        rdl_transformer_layer layer = s.layer;                                                     \
        rdl_transformer_step step = s.step;                                                        \
        (change);                                                                                  \
        EXPECT_INVALID(rdl_transformer_layer_run(NULL, &layer, &step), part);                      \
    } while (0)

static void check_refusals(void) {
    sample_layer s;
    open_layer(cases[1], "q8_0", NULL, true, &s);
    rdl_scheme *stochastic = parse_scheme("int8:rounding=stochastic");
    rdl_tensor wide = s.x, gapped = s.keys, odd = s.values;
    wide.dtype = RDL_FLOAT64;
    gapped.dtype = RDL_FLOAT16;
    gapped.strides = (const int64_t[]){3456, 1728, 192, 4};
    odd.shape = (const int64_t[]){2, 2, 9, 24};
    memset(s.keys.data, UNTOUCHED, bytes_of(&s.keys));
    EXPECT_INVALID(rdl_transformer_layer_run(NULL, NULL, &s.step), "NULL");
    REFUSED("struct_size", step.struct_size = 0);
    REFUSED("cos must not be NULL", step.cos = NULL);
    REFUSED("float64", step.x = &wide);
    REFUSED("3 axes", step.sin = &s.norms[0]);
    REFUSED("sin has shape", step.sin = &s.x);
    REFUSED("last axis", step.keys = &gapped);
    REFUSED("values has shape", step.values = &odd);
    REFUSED("keys overlaps values", step.values = &s.keys);
    REFUSED("out overlaps x", step.out = &s.x);
    REFUSED("from position 1", step.position = 1);
    REFUSED("from position -1", step.position = -1);
    REFUSED("mask has 5 bytes", (step.mask = (rdl_buffer){s.x.data, 5}));
    REFUSED("down has shape", layer.down = layer.up);
    REFUSED("a bias has shape", layer.down.bias = layer.up.bias);
    REFUSED("no seed", layer.down.activations = stochastic);
    REFUSED("mlp_norm must not be NULL", layer.mlp_norm.weight = NULL);
    REFUSED("key_norm has shape", layer.key_norm = layer.mlp_norm);
    EXPECT(is_untouched(s.keys.data, bytes_of(&s.keys)));
    rdl_scheme_free(stochastic);
    close_layer(&s);
    open_layer((layer_sizes){1, 1, 32, 4, 4, 8, 32}, "int8", NULL, false, &s);
    EXPECT_INVALID(rdl_transformer_layer_run(NULL, &s.layer, &s.step), "a head is 8 wide");
    close_layer(&s);
    open_layer((layer_sizes){1, 1, 32, 3, 2, 16, 32}, "int8", NULL, false, &s);
    EXPECT_INVALID(rdl_transformer_layer_run(NULL, &s.layer, &s.step), "whole heads");
    close_layer(&s);
}

int main(void) {
    for (size_t i = 0; i < COUNT(cases); i++) {
        check_formula(cases[i], i % 2, false);
        check_formula(cases[i], i % 2 == 0, true);
    }
    check_same_bits((layer_sizes){2, 9, 64, 6, 2, 48, 96}, RDL_BFLOAT16);
    check_same_bits((layer_sizes){1, 70, 32, 2, 2, 80, 32}, RDL_FLOAT16);
    check_same_bits((layer_sizes){5, 100, 96, 2, 1, 16, 32},
                    RDL_FLOAT32); /* The MLP takes two turns. */
    check_refusals();
    return 0;
}
