/* What the kernels of a converted graph are given. Activations are unsigned codes: a uint8 code as
 * it is, or an int8 code plus 128. Kernels may read RDL_PADDING entries past the end of any array
 * except the floats that they quantize. */
#ifndef RDL_KERNELS_LAYERS_LAYERS_H
#define RDL_KERNELS_LAYERS_LAYERS_H

#include "kernels/kernels.h"

/* The zero point and the clamp of an output, as unsigned codes. */
typedef struct rdl_clamp {
    int32_t zero, low, high;
} rdl_clamp;

/* Rows of `channels` sums become rows of codes. */
typedef struct rdl_requantizer {
    int64_t rows, channels;
    const uint32_t *offsets;  /* Added to the sums. */
    const float *multipliers; /* One a channel, like the offsets. */
    const uint8_t *residual;  /* May be NULL. */
    int32_t residual_zero;
    float residual_multiplier;
    uint8_t *target;
    int64_t stride; /* Of the residual and the target. */
    rdl_clamp clamp;
} rdl_requantizer;

typedef enum rdl_window_kind { RDL_WINDOW_WEIGHTS, RDL_WINDOW_SUM, RDL_WINDOW_MAX } rdl_window_kind;

/* Each channel of each row comes from the same channel of every tap. */
typedef struct rdl_window {
    rdl_window_kind kind;
    const uint8_t *const *taps;
    int64_t tap_count, step; /* Bytes from one row's taps to the next one's. */
    /* [tap][weight_stride], each a word that holds one integer of the kernels' `integer_size`. */
    const uint32_t *weights;
    int64_t weight_stride;
    int32_t offset; /* SUM and MAX: these two serve every channel. */
    float multiplier;
} rdl_window;

typedef struct rdl_term {
    const uint8_t *codes;
    bool repeated; /* The first one stands for all. */
    int32_t zero;
    float multiplier;
} rdl_term;

typedef enum rdl_combination {
    RDL_COMBINE_FIRST,
    RDL_COMBINE_ADD,
    RDL_COMBINE_MULTIPLY
} rdl_combination;

typedef struct rdl_layer_kernels {
    void (*requantize)(const uint32_t *sums, int64_t sum_stride, const rdl_requantizer *out);
    /* With weights, the matmul kernels' `bias` is first subtracted from each code. */
    void (*window)(const rdl_window *window, const rdl_requantizer *out);
    void (*combine)(rdl_combination combination, const rdl_term terms[2], int64_t count,
                    rdl_clamp clamp, uint8_t *target);
    /* No value is NaN. */
    void (*quantize)(const float *values, int64_t count, float scale, rdl_clamp clamp,
                     uint8_t *target);
} rdl_layer_kernels;

#endif
