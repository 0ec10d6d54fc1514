#include "statistics/histogram.h"

#include <math.h>

/* Makes room for a magnitude, by forgetting the lowest octaves. */
static void reach(rdl_histogram *histogram, float largest) {
    if (largest <= histogram->largest) return;
    const uint32_t old = rdl_first_bin(histogram->largest), first = rdl_first_bin(largest);
    for (uint32_t bin = old; bin < first && bin < old + RDL_BINS; bin++)
        histogram->counts[bin % RDL_BINS] = 0;
    histogram->largest = largest;
}

/* The bin of a value's magnitude. */
static inline uint32_t bin_at(const char *values, rdl_dtype dtype, int64_t index) {
    if (dtype == RDL_FLOAT32) {
        uint32_t bits;
        memcpy(&bits, values + 4 * index, sizeof bits);
        return bits << 1 >> (RDL_BIN_SHIFT + 1);
    }
    if (dtype == RDL_FLOAT64) {
        double value;
        memcpy(&value, values + 8 * index, sizeof value);
        return rdl_bin_of((float)fabs(value));
    }
    uint16_t half;
    memcpy(&half, values + 2 * index, sizeof half);
    const uint32_t bits = half & 0x7FFFU;
    if (dtype == RDL_BFLOAT16) return bits << 16 >> RDL_BIN_SHIFT;
    const uint32_t subnormal = rdl_bin_of((float)bits * 0x1p-24F);
    const uint32_t normal = ((bits << 13) + ((127U - 15) << 23)) >> RDL_BIN_SHIFT;
    const uint32_t mask = 0U - (bits < 0x400);
    return (subnormal & mask) | (normal & ~mask);
}

/* Without a branch: after a ReLU, zeros come at random. */
static inline uint32_t place_of(uint32_t bin, uint32_t first, uint32_t spare) {
    const uint32_t mask = 0U - ((int32_t)bin < (int32_t)first);
    return ((RDL_BINS + spare % RDL_SPARE_BINS) & mask) | (bin % RDL_BINS & ~mask);
}

/* Places are found a block at a time, in a loop that compilers turn into vector code. */
static inline __attribute__((always_inline)) void
count_as(rdl_histogram *histogram, const char *values, rdl_dtype dtype, int64_t count) {
    enum { BLOCK = 64 };
    const uint32_t first = rdl_first_bin(histogram->largest);
    int64_t done = 0;
    for (; done + BLOCK <= count; done += BLOCK) {
        uint32_t places[BLOCK];
        for (uint32_t i = 0; i < BLOCK; i++)
            places[i] = place_of(bin_at(values, dtype, done + i), first, i);
        for (uint32_t i = 0; i < BLOCK; i++)
            histogram->counts[places[i]]++;
    }
    for (; done < count; done++)
        histogram->counts[place_of(bin_at(values, dtype, done), first, 0)]++;
}

void rdl_histogram_count(rdl_histogram *histogram, const char *values, rdl_dtype dtype,
                         int64_t count, float largest) {
    reach(histogram, largest);
    if (dtype == RDL_FLOAT32) count_as(histogram, values, RDL_FLOAT32, count);
    if (dtype == RDL_FLOAT64) count_as(histogram, values, RDL_FLOAT64, count);
    if (dtype == RDL_FLOAT16) count_as(histogram, values, RDL_FLOAT16, count);
    if (dtype == RDL_BFLOAT16) count_as(histogram, values, RDL_BFLOAT16, count);
}

void rdl_histogram_merge(rdl_histogram *histogram, const rdl_histogram *other) {
    reach(histogram, other->largest);
    const uint32_t last = rdl_bin_of(other->largest);
    for (uint32_t bin = rdl_first_bin(histogram->largest); bin <= last; bin++)
        histogram->counts[bin % RDL_BINS] += other->counts[bin % RDL_BINS];
}
