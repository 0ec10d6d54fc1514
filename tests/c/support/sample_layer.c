#include "sample_layer.h"

#include <stdlib.h>

static rdl_tensor draw_tensor(int rank, const int64_t *shape, float size, uint64_t *state) {
    size_t count = 1;
    for (int axis = 0; axis < rank; axis++)
        count *= (size_t)shape[axis];
    float *values = calloc(count ? count : 1, sizeof *values);
    EXPECT(values != NULL);
    for (size_t i = 0; i < count; i++)
        values[i] = size * ((float)(next_random(state) % 2001) / 1000 - 1);
    return (rdl_tensor){values, RDL_FLOAT32, rank, shape, NULL};
}

static void open_linear(sample_layer *sample, int i, uint64_t *state) {
    const rdl_tensor w = draw_tensor(2, sample->shapes[i], 0.2F, state);
    rdl_quantized native = allocate_packed(sample->scheme, &w, RDL_LAYOUT_NATIVE);
    EXPECT_OK(rdl_quantize(NULL, &w, &native, NULL));
    const bool prepares = rdl_is_worth_preparing(&native, sample->activations);
    sample->weights[i] =
        allocate_packed(sample->scheme, &w, prepares ? RDL_LAYOUT_PREPARED : RDL_LAYOUT_NATIVE);
    EXPECT_OK(rdl_convert_layout(NULL, &native, &sample->weights[i]));
    sample->biases[i] = draw_tensor(1, sample->shapes[i], 0.5F, state);
    free_packed(&native);
    free(w.data);
}

void open_layer(layer_sizes sizes, const char *weights, const char *activations, bool extras,
                sample_layer *sample) {
    uint64_t state = 7;
    const int64_t width = sizes.width, head = sizes.head_width, inner = sizes.mlp_width;
    const int64_t queries = sizes.heads * head, keys = sizes.key_heads * head;
    *sample = (sample_layer){.sizes = sizes,
                             .scheme = parse_scheme(weights),
                             .activations = activations ? parse_scheme(activations) : NULL,
                             .shapes = {{queries, width},
                                        {keys, width},
                                        {keys, width},
                                        {width, queries},
                                        {inner, width},
                                        {inner, width},
                                        {width, inner}},
                             .x_shape = {sizes.batch, sizes.tokens, width},
                             .angle_shape = {sizes.batch, sizes.tokens, head},
                             .cache_shape = {sizes.batch, sizes.key_heads, sizes.tokens, head}};
    rdl_linear linears[LINEARS];
    for (int i = 0; i < LINEARS; i++) {
        open_linear(sample, i, &state);
        linears[i] = (rdl_linear){&sample->weights[i], sample->activations,
                                  extras ? &sample->biases[i] : NULL};
    }
    rdl_rms_norm norms[4];
    for (int i = 0; i < 4; i++) {
        sample->norms[i] =
            draw_tensor(1, (i < 2 ? sample->x_shape : sample->angle_shape) + 2, 1.5F, &state);
        norms[i] =
            (rdl_rms_norm){i < 2 || extras ? &sample->norms[i] : NULL, 0.01F * (float)(i + 1)};
    }
    sample->layer = (rdl_transformer_layer){
        sizeof sample->layer, norms[0],   norms[1],   norms[2],   norms[3],
        linears[0],           linears[1], linears[2], linears[3], linears[4],
        linears[5],           linears[6], 0.3F};
    sample->x = draw_tensor(3, sample->x_shape, 2, &state);
    sample->cos = draw_tensor(3, sample->angle_shape, 1, &state);
    sample->sin = draw_tensor(3, sample->angle_shape, 1, &state);
    sample->keys = draw_tensor(4, sample->cache_shape, 0, &state);
    sample->values = draw_tensor(4, sample->cache_shape, 0, &state);
    sample->out = draw_tensor(3, sample->x_shape, 0, &state);
    sample->step = (rdl_transformer_step){sizeof sample->step, &sample->x,    &sample->cos,
                                          &sample->sin,        &sample->keys, &sample->values,
                                          .out = &sample->out};
}

void close_layer(sample_layer *sample) {
    for (int i = 0; i < LINEARS; i++) {
        free_packed(&sample->weights[i]);
        free(sample->biases[i].data);
    }
    const rdl_tensor tensors[] = {
        sample->norms[0], sample->norms[1], sample->norms[2], sample->norms[3], sample->x,
        sample->cos,      sample->sin,      sample->keys,     sample->values,   sample->out};
    for (size_t i = 0; i < COUNT(tensors); i++)
        free(tensors[i].data);
    rdl_scheme_free(sample->scheme);
    rdl_scheme_free(sample->activations);
}
