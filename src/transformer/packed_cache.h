/* Reading an rdl_packed_cache a block at a time. */
#ifndef RDL_TRANSFORMER_PACKED_CACHE_H
#define RDL_TRANSFORMER_PACKED_CACHE_H

#include "kernels/matmul/matmul.h"
#include "kernels/transformer/transformer.h"
#include "quantize/decoder.h"

/* The keys or the values: a matrix for each block of each head. */
typedef struct rdl_packed_blocks {
    rdl_decoder decoder;
    const rdl_matmul_kernels *matmul;
    const rdl_transformer_kernels *kernels;
    int64_t stride; /* Matrices from one block of a head to the next. */
    int scale_type; /* For widen(), or -1 if the kernels cannot read the codes in place. */
} rdl_packed_blocks;

/* As rdl_decoder_open(), with `decoder.storage` set. */
rdl_status rdl_packed_blocks_open(const rdl_team *team, rdl_packed_blocks *blocks);

/* Runs `gemm` with matrix `index` as its `b`. `workspace` is padded, and could hold that matrix. */
void rdl_packed_blocks_multiply(const rdl_packed_blocks *blocks, int64_t index, rdl_small_gemm gemm,
                                float *workspace);

/* The n of H in <roundel/transformer.h>. */
static inline int64_t rdl_hadamard_order(int64_t width) { return width & -width; }

#endif
