/* Rounding a tensor to a scheme, keeping its dtype. */
#ifndef ROUNDEL_ROUND_H
#define ROUNDEL_ROUND_H

#include <roundel/scheme.h>
#include <roundel/tensor.h>

/* NULL means all zeros. Only stochastic rounding reads the seed, stream and offset. */
typedef struct rdl_round_options {
    size_t struct_size;
    uint64_t seed;
    uint64_t stream; /* Each stream of a seed is independent of the others. */
    uint64_t offset; /* Added to each value's row-major index: a shard's place in the whole. */
    /* If not NULL, gets a byte for each value in row-major order: 1 if it overflowed the element's
     * range, else 0. It must not overlap any other argument. */
    uint8_t *clipped;
    /* For rdl_quantize() on the processor: write only the codes, under the scales, zero points and
     * offsets that the packed tensor holds already. A NaN or an infinity is then refused. It has
     * no effect under a scheme that stores no scales. */
    bool keep_scales;
} rdl_round_options;

/* Writes what rdl_quantize() then rdl_dequantize() would. `out` has the shape and dtype of `x` and
 * any strides. It may be the very same view as `x`; any other overlap is refused. Every NaN comes
 * out as the positive quiet NaN. */
RDL_API rdl_status rdl_round(rdl_context *context, const rdl_scheme *scheme, const rdl_tensor *x,
                             const rdl_tensor *out, const rdl_round_options *options);

#endif
