/* The kernels of matrix products, with the conventions of kernels/kernels.h.
 *
 * An integer code is read as a *level* from 0 to 255, which stands for (level - origin - zero) *
 * scale. The products take a weight as its level less the kernels' `bias`, and an activation as a
 * signed byte. */
#ifndef RDL_KERNELS_MATMUL_MATMUL_H
#define RDL_KERNELS_MATMUL_MATMUL_H

#include <roundel/matmul.h>

#include "kernels/layers/layers.h"

enum {
    RDL_SEGMENT_SHIFT = 5,
    RDL_SEGMENT = 1 << RDL_SEGMENT_SHIFT, /* Values in each integer sum of a block product. */
    RDL_MAX_LANES = 16,
    /* Rows can be read, and activations are zeros, up to a multiple of this many values. */
    RDL_ROW_GRAIN = RDL_MAX_LANES * RDL_SEGMENT,
};

typedef enum rdl_row_form {
    RDL_FORM_NIBBLES, /* Any 4-bit element with finite values. */
    RDL_FORM_LEVELS,  /* An integer in each byte. */
    RDL_FORM_FLOAT8,  /* With subnormals and two zeros, and finite codes that fit float16's fields.
                       */
    RDL_FORM_FLOATS,  /* Decoded and scaled already. */
} rdl_row_form;

typedef struct rdl_row_format {
    rdl_row_form form;
    const rdl_element *element;
    int origin;
    uint8_t flip;       /* LEVELS: a code becomes its level by this exclusive or. */
    bool high_first;    /* NIBBLES, like the next two. */
    float values[16];   /* Before the zero and the scale. */
    uint8_t levels[16]; /* If the values are whole; below 64. */
} rdl_row_format;

/* Consecutive rows of a packed matrix. */
typedef struct rdl_rows {
    const rdl_row_format *format;
    const uint8_t *codes;
    int64_t stride, count, depth; /* Bytes, rows, and values in each. */
    /* Padded, with one entry for each 2^shift values of a row, which is 16 or more. */
    const float *scales, *zeros; /* `zeros` is NULL if all are. */
    int64_t scale_stride;
    int shift;
    const char *next_scales; /* To prefetch, at this many bytes a row. */
    int64_t next_scale_size;
} rdl_rows;

/* A tile holds a stretch of some rows, ready to be broadcast a word at a time. A strip holds one
 * row in each lane, a vector for each word. */
enum {
    RDL_TILE_GROUP = 12, /* A tile has room for a multiple of this many rows. */
    RDL_TILE_BYTES = 2048,
    RDL_TILE_SEGMENTS = RDL_TILE_BYTES / RDL_SEGMENT,
};

typedef struct rdl_tile_row {
    _Alignas(64) uint8_t bytes[RDL_TILE_BYTES];
    float scales[RDL_TILE_SEGMENTS], zeros[RDL_TILE_SEGMENTS]; /* Of segments; less the bias. */
    char stagger[64]; /* Spreads the rows over the sets of the cache. */
} rdl_tile_row;

typedef enum rdl_product_kind {
    RDL_PRODUCT_FLOATS,
    RDL_PRODUCT_INTEGERS, /* Modulo 2^32, with no zeros or scales. */
    RDL_PRODUCT_BLOCKS,
} rdl_product_kind;

typedef struct rdl_tile_product {
    rdl_product_kind kind;
    const rdl_tile_row *tile;
    int64_t rows, steps; /* A step is one word. BLOCKS takes whole segments. */
    const char *strips;
    int64_t strip_count, strip_stride;
    /* BLOCKS: for each segment a vector of sums, and one of scales, `strip_stride` apart too. */
    const char *segment_sums, *segment_scales;
    uint32_t *sums; /* Of each row, a vector for each strip: int32 or float32. */
    int64_t sum_stride;
    bool first;        /* The sums start from zero. */
    const char *ahead; /* Bytes to prefetch, which may lie outside any buffer. */
    int64_t ahead_start, ahead_size;
} rdl_tile_product;

/* One row of activations, for products with many rows of weights. All arrays are padded. */
typedef struct rdl_dot_row {
    const void *values;                         /* After arrange(). */
    const float *segment_sums, *segment_scales; /* BLOCKS */
    float *terms; /* BLOCKS: room for RDL_MAX_LANES rows of a float for each segment. */
} rdl_dot_row;

/* Of a row of activations, for INTEGERS. */
typedef struct rdl_row_terms {
    int64_t sum, zero;
    float scale;
} rdl_row_terms;

/* Turns rows of sums, one for each row of activations, into results in place. */
typedef struct rdl_epilogue {
    uint32_t *sums; /* Each row is padded. */
    int64_t stride, rows, columns;
    /* Unless `row_terms` is NULL, the sums are of integers, and zeros are yet to be taken out. */
    const rdl_row_terms *row_terms;
    const uint32_t *zeros;         /* Padded, like the next three. */
    const uint32_t *centered_sums; /* Of each weight row less its zero; NULL if not needed. */
    const float *scales;           /* NULL to stop at the exact integers. */
    const float *bias;             /* May be NULL. */
    rdl_activation_function function;
} rdl_epilogue;

/* A dtype, or the bytes of e8m0. */
enum { RDL_EXPONENT_BYTES = RDL_BFLOAT16 + 1 };

typedef struct rdl_product_kernels {
    int lanes, bias;
    int level_size; /* Bytes in tiles and strips. */

    /* `count` values of any type but float64, times `factor`, into a padded array. */
    void (*widen)(const void *values, int type, int64_t count, float factor, float *out);
    /* The reverse for 16 bits, from a padded array into another. */
    void (*narrow)(const float *values, int64_t count, rdl_dtype dtype, void *out);
    /* Words, in whole blocks of `lanes` by `lanes`. Strides are in bytes. */
    void (*transpose)(const void *source, int64_t source_stride, int64_t rows, int64_t columns,
                      void *target, int64_t target_stride);

    /* Each writes `count` values of each row from `column`, both multiples of 64, `stride` bytes
     * apart: as float32, or as levels less `offset` in `size` bytes. */
    void (*stage_floats)(const rdl_rows *rows, int64_t column, int64_t count, void *out,
                         int64_t stride);
    void (*stage_levels)(const rdl_rows *rows, int64_t column, int64_t count, int offset, int size,
                         void *out, int64_t stride);
    /* The scales and zeros of those values' segments. */
    void (*stage_segments)(const rdl_rows *rows, int64_t column, int64_t count, rdl_tile_row *tile);
    /* Of each segment of `count` signed bytes, which is a multiple of RDL_ROW_GRAIN. */
    void (*sum_segments)(const void *values, int64_t count, float *out);

    void (*multiply_tile)(const rdl_tile_product *product);

    /* Reorders such a count of float32 values or bytes in place, for products with nibbles. */
    void (*arrange)(void *values, int64_t count, int size, bool high_first);
    /* One sum for each of the rows, into a padded array. */
    void (*multiply_row)(rdl_product_kind kind, const rdl_rows *rows, const rdl_dot_row *x,
                         uint32_t *sums);

    void (*finish)(const rdl_epilogue *epilogue);

    rdl_layer_kernels layers;
} rdl_product_kernels;

/* `dot_products` picks those for VNNI or Arm's dot-product instructions. */
const rdl_product_kernels *rdl_product_kernels_for(rdl_backend backend, bool dot_products);

#endif
