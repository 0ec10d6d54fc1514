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
    float *floats; /* Unless NULL, takes the products with the multipliers in place of `target`. */
} rdl_requantizer;

enum {
    RDL_PATCH_STEP = 8,   /* Patches and rows of weights are a multiple of this long. */
    RDL_PATCH_GRAIN = 12, /* Whole tiles of patches, for every kernel. */
    RDL_NOTED_ROWS = 4,
    RDL_NOTED_COLUMNS = 64 * RDL_PATCH_STEP,
};

/* How to sum a block of patches on the instruction sets that layers/patches.h describes. */
typedef struct rdl_patch_notes {
    uint64_t fours, twos, wide; /* Each step of the block has its bit in one of them. */
    /* For each row of centered patches: takes out the 128 that makes each weight unsigned. */
    uint32_t corrections[RDL_NOTED_ROWS];
    _Alignas(64) char widened[RDL_NOTED_ROWS * RDL_NOTED_COLUMNS * 2];
} rdl_patch_notes;

/* A *patch* is a row with the codes of one window, less `origin`, modulo 256. Rows are padded, and
 * those up to a multiple of RDL_PATCH_GRAIN can be read. */
typedef struct rdl_patches {
    uint8_t *bytes;
    int64_t count, width, stride;
    int origin;
    rdl_patch_notes *notes; /* If `integer_size` is 2: one for each block, in row-major order. */
} rdl_patches;

/* A depthwise window of 3 by 3, for whole lines of one image. Rows of the output adjoin. */
typedef struct rdl_slide {
    const uint8_t *image;
    const uint8_t *padding; /* A line of the zero point. */
    int64_t height, width;
    int64_t top, left;       /* Of the first window. It may start outside the image. */
    int64_t outputs;         /* In a line. */
    int stride;              /* 1 or 2, along both axes. */
    const uint32_t *weights; /* As for rdl_window, like the next. */
    int64_t weight_stride;
} rdl_slide;

typedef enum rdl_window_kind { RDL_WINDOW_WEIGHTS, RDL_WINDOW_SUM, RDL_WINDOW_MAX } rdl_window_kind;

/* Each channel of each row comes from the same channel of every tap. */
typedef struct rdl_window {
    rdl_window_kind kind;
    const uint8_t *const *taps;
    int64_t tap_count, step; /* Bytes from one row's taps to the next one's. */
    /* [tap][weight_stride], each a word that holds one integer of the kernels' `integer_size`. */
    const uint32_t *weights;
    int64_t weight_stride;
    int32_t offset; /* SUM and MAX, which take no residual and make codes: these two serve all. */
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
    /* The `origin` of patches of codes with this zero point. */
    int (*patch_origin)(int zero);
    /* Fills part of some patches from rows that are `step` bytes apart. It overwrites up to
     * RDL_PADDING bytes after each. */
    void (*gather)(const rdl_patches *patches, int64_t row, int64_t rows, int64_t column,
                   int64_t columns, const uint8_t *source, int64_t step);
    /* Writes the notes, once the patches are whole. */
    void (*survey)(const rdl_patches *patches);
    /* The panels hold signed weights, with a row for each channel. See storage/panels.h. */
    void (*multiply)(const rdl_patches *patches, const uint8_t *panels, const rdl_requantizer *out);

    /* From panels whose rows are `width` long to the `weights` of a window, in whole vectors. */
    void (*spread)(const uint8_t *panels, int64_t width, int64_t taps, int64_t channels,
                   uint32_t *weights, int64_t weight_stride);
    /* Here and with a window's weights, the matmul kernels' `bias` is subtracted from each code. */
    void (*slide)(const rdl_slide *slide, const rdl_requantizer *out);
    void (*window)(const rdl_window *window, const rdl_requantizer *out);
    void (*combine)(rdl_combination combination, const rdl_term terms[2], int64_t count,
                    rdl_clamp clamp, uint8_t *target);
    /* No value is NaN. */
    void (*quantize)(const float *values, int64_t count, float scale, rdl_clamp clamp,
                     uint8_t *target);
} rdl_layer_kernels;

#endif
