/* Matmuls on packed weights, and low-precision accumulation. */
#ifndef ROUNDEL_MATMUL_H
#define ROUNDEL_MATMUL_H

#include <roundel/quantized.h>

typedef enum rdl_activation_function {
    RDL_FUNCTION_NONE = 0,
    RDL_FUNCTION_RELU = 1,
    RDL_FUNCTION_RELU6 = 2
} rdl_activation_function;

/* function(x[..., K] weights[N, K]^T + bias[N]). docs/reference/matmul.md has the formulas. */
typedef struct rdl_product {
    size_t struct_size;
    const rdl_quantized *weights; /* Any scheme and layout. They are read where they are. */

    /* Exactly one of these two. */
    const rdl_tensor *x;
    const rdl_quantized *quantized_x;
    /* Unless NULL, `x` is first quantized to this scheme, which does not round stochastically. */
    const rdl_scheme *activations;

    const rdl_tensor *bias; /* May be NULL. */
    rdl_activation_function function;

    /* Exactly one of these four, of shape [..., N], and apart from every input. */
    const rdl_tensor *out;
    /* An 8-bit element with a fixed scale or none, which does not round stochastically. */
    const rdl_quantized *quantized_out;
    /* Dense arrays, for the exact sums of the codes less their zero points. These take integers of
     * at most 8 bits with one scale a row or fewer, and neither a bias nor a function. `sums32` is
     * refused if any codes could overflow it. */
    int32_t *sums32;
    int64_t *sums64;
} rdl_product;

/* Runs the matmul that `product` describes. Its result has the same bits for every thread count,
 * and with quantized activations also on every backend. */
RDL_API rdl_status rdl_matmul(rdl_context *context, const rdl_product *product);

#define RDL_MAX_GROUPED 8

/* Runs up to RDL_MAX_GROUPED matmuls, such as a token's experts, with the results of rdl_matmul().
 * Threads meet once for all of them. Neighbours with the same `x` and `activations` pointers, and
 * weights of one kind, quantize and pack `x` once. No output overlaps any input or other output. */
RDL_API rdl_status rdl_grouped_matmul(rdl_context *context, const rdl_product *const *products,
                                      size_t count);

/* Whether these weights can take RDL_LAYOUT_PREPARED, and a matmul with activations of that scheme
 * is then faster. If so, copy them once with rdl_convert_layout() and free the original: the
 * results keep their bits, and the original can be had back. The buffers of `weights` are not read.
 * NULL `activations` stands for floats, for which it is true of few schemes. */
RDL_API bool rdl_is_worth_preparing(const rdl_quantized *weights, const rdl_scheme *activations);

/* How products are summed. The schemes are unscaled. See docs/reference/rounded-matmul.md. */
typedef struct rdl_accumulation {
    size_t struct_size;
    const rdl_scheme *accumulator; /* Rounds each partial sum. Required. */
    const rdl_scheme *product;     /* Rounds each product. Default: products are exact. */
    int64_t chunk;                 /* Products in each inner sum. Default: all of them. */
    const rdl_scheme *total;       /* Rounds the sum of the chunks. Default: `accumulator`. */
} rdl_accumulation;

/* out[M, N] = a[M, K] b[K, N], as hardware with narrow accumulators would compute it. All three are
 * float32 matrices of any strides, and `out` overlaps neither input. `options` keys stochastic
 * rounding and must not ask for `clipped`. */
RDL_API rdl_status rdl_rounded_matmul(rdl_context *context, const rdl_accumulation *accumulation,
                                      const rdl_tensor *a, const rdl_tensor *b,
                                      const rdl_tensor *out, const rdl_round_options *options);

#endif
