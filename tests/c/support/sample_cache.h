/* A small rdl_packed_cache with seeded contents. */
#ifndef RDL_TESTS_SAMPLE_CACHE_H
#define RDL_TESTS_SAMPLE_CACHE_H

#include "packed.h"

enum { BLOCKS = 3, PACKED = BLOCKS * RDL_CACHE_BLOCK, BATCH = 2, KEY_HEADS = 2 };
enum { HEADS = BATCH * KEY_HEADS, MOST_WIDTH = 96 };

/* It points into itself. */
typedef struct sample_cache {
    rdl_packed_cache view;
    rdl_scheme *scheme;
    rdl_quantized packed[2];
    int64_t shapes[2][5], mean_shape[4], row_shape[4], sinks[BATCH];
    rdl_tensor means, rows[3];
    float decoded[2][HEADS * PACKED * MOST_WIDTH];
    float mean_values[HEADS * BLOCKS * MOST_WIDTH], row_values[3][HEADS * MOST_WIDTH];
} sample_cache;

void open_cache(const char *scheme, int64_t width, sample_cache *c);
void close_cache(sample_cache *c);

#endif
