/* Packed tensors. docs/reference/schemes.md describes the bytes. */
#ifndef ROUNDEL_QUANTIZED_H
#define ROUNDEL_QUANTIZED_H

#include <roundel/round.h>

typedef enum rdl_layout {
    RDL_LAYOUT_NATIVE = 0,
    RDL_LAYOUT_GGUF = 1,         /* GGUF's blocks, scales included, all in `codes`. */
    RDL_LAYOUT_BITSANDBYTES = 2, /* 4-bit codes of the flattened tensor, high nibble first. */
    /* A matrix of weights, interleaved for rdl_matmul(). Its bytes may change in any release, so
     * convert it to another layout to store it. */
    RDL_LAYOUT_PREPARED = 3
} rdl_layout;

typedef struct rdl_buffer {
    void *data; /* Needs no alignment. May be NULL if `size` is 0. */
    size_t size;
} rdl_buffer;

/* Describes a packed tensor. The caller owns all that it points to. Each buffer has exactly the
 * size that rdl_quantized_sizes() gives it, and none overlaps another. */
typedef struct rdl_quantized {
    size_t struct_size;
    const rdl_scheme *scheme;
    rdl_layout layout;
    int rank;
    const int64_t *shape;
    rdl_buffer codes;
    rdl_buffer scales;
    rdl_buffer zero_points;
    rdl_buffer outer_scales;
    rdl_buffer offsets;
    rdl_buffer outer_offsets;
} rdl_quantized;

/* Sets the `size` of each buffer from the scheme, layout and shape. */
RDL_API rdl_status rdl_quantized_sizes(rdl_quantized *quantized);

/* The shape of the scales (and zero points and offsets) of a tensor under a scaled scheme.
 * `scale_shape` has room for max(rank, 1) sizes. For the outer scales, pass the scale_format and
 * this result; for the outer offsets, the offset_format. */
RDL_API rdl_status rdl_scale_shape(const rdl_scheme *scheme, int rank, const int64_t *shape,
                                   int *scale_rank, int64_t *scale_shape);

/* Fills the buffers of `quantized`, which has the shape of `x`. Fails with RDL_UNREPRESENTABLE,
 * naming the index, if `x` holds a NaN or an infinity that the storage would have to hide. */
RDL_API rdl_status rdl_quantize(rdl_context *context, const rdl_tensor *x,
                                const rdl_quantized *quantized, const rdl_round_options *options);

/* Writes what rdl_quantize() would to every part but the codes, and fails as it does. The option
 * `keep_scales` then quantizes any values under those scales, or under ones from rdl_pack(). */
RDL_API rdl_status rdl_choose_scales(rdl_context *context, const rdl_tensor *x,
                                     const rdl_quantized *quantized);

/* `out` has the shape of `quantized`, any dtype and any strides. Any bytes decode to something. */
RDL_API rdl_status rdl_dequantize(rdl_context *context, const rdl_quantized *quantized,
                                  const rdl_tensor *out);

/* Sets each value t of `total` to fl32(fl32(alpha * v) + fl32(beta * t)), where v is what
 * rdl_dequantize() would write there; a NaN is the positive quiet one. `total` is float32, with the
 * shape of `quantized` and any strides. With alpha = -1 and beta = 1, what was quantized becomes
 * its rounding error. */
RDL_API rdl_status rdl_dequantize_add(rdl_context *context, const rdl_quantized *quantized,
                                      float alpha, float beta, const rdl_tensor *total);

/* Row i of `out`, a matrix [count, K], becomes row `rows[i]` of `quantized`, a matrix [N, K]. */
RDL_API rdl_status rdl_dequantize_rows(rdl_context *context, const rdl_quantized *quantized,
                                       const int64_t *rows, const rdl_tensor *out);

/* Copies between two descriptions that have equal schemes and shapes, and any layouts. */
RDL_API rdl_status rdl_convert_layout(rdl_context *context, const rdl_quantized *from,
                                      const rdl_quantized *to);

/* The parts of a packed tensor as dense row-major arrays.
 *
 * A code or a zero point takes 1, 2 or 4 bytes, the least that holds the element's bits. It is
 * sign-extended if the scheme has `signed_codes`. Scales and offsets are decoded to float32:
 * `scales` holds what multiplies the elements, with the outer scale applied, and `offsets`
 * likewise. */
typedef enum rdl_part {
    RDL_PART_CODES = 0,
    RDL_PART_SCALES = 1,
    RDL_PART_ZERO_POINTS = 2,
    RDL_PART_OUTER_SCALES = 3,
    RDL_PART_OFFSETS = 4,
    RDL_PART_OUTER_OFFSETS = 5 /* The scales of the offsets. */
} rdl_part;

/* The buffer of a part. NULL after the last part that `struct_size` covers, so that a loop from 0
 * finds them all. */
RDL_API rdl_buffer *rdl_quantized_buffer(rdl_quantized *quantized, rdl_part part);

/* `size` is that of the whole array in bytes. A fixed scale and its zero point unpack as one value
 * each. Asking for a part that the scheme lacks is an error. */
RDL_API rdl_status rdl_unpack(rdl_context *context, const rdl_quantized *quantized, rdl_part part,
                              void *array, size_t size);

/* The inverse of rdl_unpack(). Pack an outer part before the one that it scales. Fails with
 * RDL_UNREPRESENTABLE, naming the index, on a value that the storage cannot hold exactly, or that
 * differs from the scheme's fixed scale or zero point. */
RDL_API rdl_status rdl_pack(rdl_context *context, const rdl_quantized *quantized, rdl_part part,
                            const void *array, size_t size);

#endif
