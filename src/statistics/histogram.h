/* Counts of magnitudes, and the thresholds that they suggest. A bin is the top bits of a float32,
 * so bins double in width with each octave and their edges never move: counts add exactly, in any
 * order, and an outlier costs the other values no resolution. */
#ifndef RDL_STATISTICS_HISTOGRAM_H
#define RDL_STATISTICS_HISTOGRAM_H

#include <roundel/tensor.h>
#include <string.h>

enum {
    RDL_BIN_SHIFT = 14,
    RDL_OCTAVE_BINS = 1 << (23 - RDL_BIN_SHIFT),
    RDL_OCTAVES = 32,
    RDL_BINS = RDL_OCTAVES * RDL_OCTAVE_BINS,
    /* Zeros are spread over several counters, so that one increment need not wait for the last. */
    RDL_SPARE_BINS = 16
};

/* Holds the octaves up to that of `largest`. Anything less, or subnormal, counts as zero, and zeros
 * are left out, as every grid has them exactly. */
typedef struct rdl_histogram {
    float largest;
    uint64_t counts[RDL_BINS + RDL_SPARE_BINS]; /* Bin b is at b % RDL_BINS. */
} rdl_histogram;

static inline uint32_t rdl_bin_of(float magnitude) {
    uint32_t bits;
    memcpy(&bits, &magnitude, sizeof bits);
    return bits >> RDL_BIN_SHIFT;
}

static inline uint32_t rdl_first_bin(float largest) {
    const uint32_t octave = rdl_bin_of(largest) / RDL_OCTAVE_BINS;
    return (octave < RDL_OCTAVES ? 1 : octave - RDL_OCTAVES + 1) * RDL_OCTAVE_BINS;
}

/* `largest` is the largest magnitude among the values, and is finite. */
void rdl_histogram_count(rdl_histogram *histogram, const char *values, rdl_dtype dtype,
                         int64_t count, float largest);
void rdl_histogram_merge(rdl_histogram *histogram, const rdl_histogram *other);

/* Thresholds, at most `largest`. `top_code` is the code that the threshold lands on. */
double rdl_percentile_threshold(const rdl_histogram *histogram, double percentile);
double rdl_mse_threshold(const rdl_histogram *histogram, int top_code);
double rdl_kl_threshold(const rdl_histogram *histogram, int top_code);

#endif
