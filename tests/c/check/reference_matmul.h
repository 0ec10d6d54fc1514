/* What the matmul and layer kernels must compute, one value at a time. */
#ifndef CHECK_REFERENCE_MATMUL_H
#define CHECK_REFERENCE_MATMUL_H

#include "kernels/matmul/matmul.h"
#include "reference.h"

/* reference_matmul.c */

/* Of value `column` of a row. The last two are for NIBBLES and BYTES. */
float reference_weight(const rdl_rows *rows, int64_t row, int64_t column);
float reference_weight_scale(const rdl_rows *rows, int64_t row, int64_t column);
int reference_unsigned_code(const rdl_rows *rows, int64_t row, int64_t column);
int reference_zero_code(const rdl_rows *rows, int64_t row, int64_t column);

/* These return the bits of an int32 or a float32. */

/* Of a row of the block and a row of the panels, added to `before`. */
uint32_t reference_gemm(const rdl_matmul_kernels *layout, const rdl_gemm *gemm, int64_t row,
                        int64_t column, uint32_t before);
/* `x` has not been arranged. Floats are summed exactly, and rounded once. */
uint32_t reference_gemv(rdl_matmul_kind kind, int bias, const rdl_rows *rows, int64_t row,
                        const rdl_gemv_input *x);
uint32_t reference_finish(const rdl_epilogue *epilogue, int64_t row, int64_t column, uint32_t sum);

/* Where arrange() puts value `index`. */
int64_t reference_arranged(int lanes, int size, bool high_first, int64_t index);

/* reference_layers.c */

int reference_panel_weight(const uint8_t *panels, int64_t width, int64_t row, int64_t column);

/* Each returns an unsigned code, or the bits of a float if `out` takes those. */

uint32_t reference_requantize(const rdl_requantizer *out, int64_t row, int64_t channel,
                              uint32_t sum);
uint32_t reference_window(const rdl_matmul_kernels *layout, const rdl_window *window,
                          const rdl_requantizer *out, int64_t row, int64_t channel);
uint32_t reference_slide(const rdl_matmul_kernels *layout, const rdl_slide *slide,
                         const rdl_requantizer *out, int64_t row, int64_t channel);
int reference_combine(rdl_combination combination, const rdl_term terms[2], int64_t index,
                      rdl_clamp clamp);
int reference_quantize(float value, float scale, rdl_clamp clamp);

#endif
