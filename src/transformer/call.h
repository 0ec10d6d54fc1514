/* One run of a layer: checks.c fills this in, and layer.c and attention.c work from it. */
#ifndef RDL_TRANSFORMER_CALL_H
#define RDL_TRANSFORMER_CALL_H

#include <roundel/transformer.h>

#include "transformer/packed_cache.h"

enum { RDL_ATTENTION_NORM, RDL_MLP_NORM, RDL_QUERY_NORM, RDL_KEY_NORM, RDL_NORMS };

/* The keys or the values. */
typedef struct rdl_cache {
    char *data;
    rdl_dtype dtype;
    int64_t batch_stride, head_stride, token_stride; /* In bytes. */
} rdl_cache;

/* An rdl_packed_cache. */
typedef struct rdl_packed_tokens {
    int64_t blocks; /* 0 if there is none. */
    rdl_packed_blocks keys, values;
    rdl_cache key_means, key_scales, sink_keys, sink_values;
    const char *sinks;
} rdl_packed_tokens;

typedef struct rdl_layer_call {
    rdl_transformer_layer layer;
    rdl_transformer_step step;
    int64_t batch, tokens, width, heads, key_heads, head_width, length, mlp_width;
    rdl_view x, cos, sin, out;
    rdl_view norms[RDL_NORMS]; /* One that is absent has no values. */
    rdl_cache keys, values;
    rdl_packed_tokens packed;
    rdl_executor executor;
    const rdl_matmul_kernels *matmul;
    const rdl_transformer_kernels *kernels;
} rdl_layer_call;

/* Fills in all that comes before `executor`, which starts as zeros, but opens no decoder. */
rdl_status rdl_layer_call_open(const rdl_transformer_layer *layer, const rdl_transformer_step *step,
                               rdl_layer_call *call);

/* The same for rdl_packed_cache_decode(), of which only the caches and their sizes are filled in.
 */
rdl_status rdl_decoding_call_open(const rdl_packed_cache *packed, const rdl_tensor *keys,
                                  const rdl_tensor *values, rdl_layer_call *call);

typedef rdl_status rdl_call_work(void *argument);

/* Once `executor` is set: runs `work` with the kernels, the decoders and the default floating-point
 * environment. */
rdl_status rdl_layer_call_run(rdl_layer_call *call, rdl_call_work *work, void *argument);

/* As it was given, so it may be any number. */
int64_t rdl_sink_of(const rdl_packed_tokens *packed, int64_t sequence);

/* `floats` is padded. */
void rdl_store_floats(const rdl_layer_call *call, const float *floats, int64_t count,
                      rdl_dtype dtype, char *target);

/* The tokens that a row of the mask covers. */
static inline int64_t rdl_mask_width(const rdl_layer_call *call) {
    return call->packed.blocks * RDL_CACHE_BLOCK + call->length;
}

static inline char *rdl_cache_row(const rdl_cache *cache, int64_t sequence, int64_t head,
                                  int64_t token) {
    return cache->data + sequence * cache->batch_stride + head * cache->head_stride +
           token * cache->token_stride;
}

/* Replaces each head of queries[batch][tokens][heads][head_width] with what it attends to. */
rdl_status rdl_attend(const rdl_layer_call *call, float *queries);

#endif
