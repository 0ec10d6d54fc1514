/* A small transformer layer with seeded weights, and buffers for running it. */
#ifndef RDL_TESTS_SAMPLE_LAYER_H
#define RDL_TESTS_SAMPLE_LAYER_H

#include "packed.h"

enum { LINEARS = 7 };

typedef struct layer_sizes {
    int64_t batch, tokens, width, heads, key_heads, head_width, mlp_width;
} layer_sizes;

/* It points into itself. Its cache has room for its tokens and no more. */
typedef struct sample_layer {
    layer_sizes sizes;
    rdl_transformer_layer layer;
    rdl_transformer_step step;
    rdl_scheme *scheme, *activations;
    rdl_quantized weights[LINEARS];
    rdl_tensor biases[LINEARS], norms[4], x, cos, sin, keys, values, out;
    int64_t shapes[LINEARS][2], x_shape[3], angle_shape[3], cache_shape[4];
} sample_layer;

/* `activations` may be NULL. With `extras` it has biases, and norms over each head. */
void open_layer(layer_sizes sizes, const char *weights, const char *activations, bool extras,
                sample_layer *sample);
void close_layer(sample_layer *sample);

#endif
