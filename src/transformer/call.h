/* One run of a layer: checks.c fills this in, and layer.c and attention.c work from it. */
#ifndef RDL_TRANSFORMER_CALL_H
#define RDL_TRANSFORMER_CALL_H

#include <roundel/transformer.h>

#include "kernels/matmul/matmul.h"
#include "kernels/transformer/transformer.h"
#include "tensor/team.h"
#include "tensor/view.h"

enum { RDL_ATTENTION_NORM, RDL_MLP_NORM, RDL_QUERY_NORM, RDL_KEY_NORM, RDL_NORMS };

/* The keys or the values. */
typedef struct rdl_cache {
    char *data;
    rdl_dtype dtype;
    int64_t batch_stride, head_stride, token_stride; /* In bytes. */
} rdl_cache;

typedef struct rdl_layer_call {
    rdl_transformer_layer layer;
    rdl_transformer_step step;
    int64_t batch, tokens, width, heads, key_heads, head_width, length, mlp_width;
    rdl_view x, cos, sin, out;
    rdl_view norms[RDL_NORMS]; /* One that is absent has no values. */
    rdl_cache keys, values;
    rdl_executor executor;
    const rdl_matmul_kernels *matmul;
    const rdl_transformer_kernels *kernels;
} rdl_layer_call;

/* Fills in all that comes before `executor`, which starts as zeros. */
rdl_status rdl_layer_call_open(const rdl_transformer_layer *layer, const rdl_transformer_step *step,
                               rdl_layer_call *call);

static inline char *rdl_cache_row(const rdl_cache *cache, int64_t sequence, int64_t head,
                                  int64_t token) {
    return cache->data + sequence * cache->batch_stride + head * cache->head_stride +
           token * cache->token_stride;
}

/* Replaces each head of queries[batch][tokens][heads][head_width] with what it attends to. */
rdl_status rdl_attend(const rdl_layer_call *call, float *queries);

#endif
