/* A whole layer of a Llama-style language model on packed weights, in one call. */
#ifndef ROUNDEL_TRANSFORMER_H
#define ROUNDEL_TRANSFORMER_H

#include <roundel/matmul.h>

/* x weights^T + bias, with the fields of rdl_product. */
typedef struct rdl_linear {
    const rdl_quantized *weights;
    const rdl_scheme *activations;
    const rdl_tensor *bias;
} rdl_linear;

/* weight * x / sqrt(mean(x^2) + epsilon) */
typedef struct rdl_rms_norm {
    const rdl_tensor *weight;
    float epsilon;
} rdl_rms_norm;

/*     n = attention_norm(x)
 *     q, k, v = rotate(query_norm(query(n))), rotate(key_norm(key(n))), value(n)
 *     h = x + output(softmax(scale q k^T) v)
 *     out = h + down(silu(gate(mlp_norm(h))) * up(mlp_norm(h)))
 *
 * For a head with halves a and b, rotate(a, b) = (a, b) cos + (-b, a) sin. Consecutive query heads
 * share a key head. The widths of `x`, of a head and of `gate` are multiples of 16. */
typedef struct rdl_transformer_layer {
    size_t struct_size;
    rdl_rms_norm attention_norm, mlp_norm;
    rdl_rms_norm query_norm, key_norm; /* Over each head. Without a weight there is none. */
    rdl_linear query, key, value, output, gate, up, down;
    float scale;
} rdl_transformer_layer;

enum { RDL_CACHE_BLOCK = 64 };

/* The first tokens of a cache, in blocks of RDL_CACHE_BLOCK. With k and v as they are decoded,
 *
 *     key = key_means + key_scales * H(k)        value = H(v)
 *
 * H is the orthonormal Walsh-Hadamard transform, in Sylvester's order, of each n channels, where n
 * is the largest power of two that divides the head's width. It is its own inverse. Tensors are
 * dense along their last axis. */
typedef struct rdl_packed_cache {
    size_t struct_size;
    const rdl_quantized *keys;    /* [blocks, batch, key heads, head width, RDL_CACHE_BLOCK] */
    const rdl_quantized *values;  /* [blocks, batch, key heads, RDL_CACHE_BLOCK, head width] */
    const rdl_tensor *key_means;  /* [batch, key heads, blocks, head width] */
    const rdl_tensor *key_scales; /* [batch, key heads, 1, head width], like the next two. */
    /* These take the place of token `sinks[i]` of sequence i, if the blocks have such a token. */
    const rdl_tensor *sink_keys, *sink_values;
    rdl_buffer sinks; /* [batch] int64 */
} rdl_packed_cache;

/* Writes its tokens to two tensors of [batch, key heads, blocks * RDL_CACHE_BLOCK, head width],
 * which are as those of a step. */
RDL_API rdl_status rdl_packed_cache_decode(rdl_context *context, const rdl_packed_cache *packed,
                                           const rdl_tensor *keys, const rdl_tensor *values);

/* Some new tokens of a batch of sequences. No tensor is float64. */
typedef struct rdl_transformer_step {
    size_t struct_size;
    const rdl_tensor *x;         /* [batch, tokens, width] */
    const rdl_tensor *cos, *sin; /* [batch or 1, tokens, head width] */
    /* The cache: [batch, key heads, length, head width], dense along the last axis. The new tokens
     * are written from `position` on, and are then read as they were stored. */
    const rdl_tensor *keys, *values;
    int64_t position;
    /* [batch or 1, tokens, length] bytes, not 0 where a token attends. A token that attends to
     * nothing gets zeros. Without a mask, each attends to itself and to all before it. */
    rdl_buffer mask;
    const rdl_tensor *out; /* Of the shape of `x`. */
    /* NULL, or tokens that come before those of `keys` and `values`, and are only read. Each row of
     * the mask then begins with a byte for each of them. `position` does not count them. */
    const rdl_packed_cache *packed;
} rdl_transformer_step;

/* Everything between the matmuls is float32, and has the same bits for every backend and thread
 * count. A failure other than RDL_INVALID_ARGUMENT may leave anything in the outputs. */
RDL_API rdl_status rdl_transformer_layer_run(rdl_context *context,
                                             const rdl_transformer_layer *layer,
                                             const rdl_transformer_step *step);

#endif
