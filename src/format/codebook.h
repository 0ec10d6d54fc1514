/* The tables with which kernels round to a codebook: one block without pointers, built once for a
 * scheme.
 *
 * A value's *rank* is its place among the distinct values in ascending order. A *cut* is the
 * largest input that stays below the next rank, so an input's rank is the number of cuts that it
 * exceeds. Under stochastic rounding that is the rank of its lower neighbour. */
#ifndef RDL_FORMAT_CODEBOOK_H
#define RDL_FORMAT_CODEBOOK_H

#include "format/element.h"

typedef enum rdl_codebook_row {
    RDL_ROW_ENTRIES, /* By code. */
    RDL_ROW_VALUES,  /* By rank; the last one is repeated. */
    RDL_ROW_CODES,   /* By rank: the first code of the value, plus 256 times the last. */
    RDL_ROW_CUTS, /* A search tree, in which node i leads to 2i and 2i + 1. The root is node 1. */
    RDL_ROW_NEAREST_CUTS, /* The same for rounding to nearest. */
    RDL_ROWS
} rdl_codebook_row;

enum { RDL_ROW_SIZE = RDL_MAX_TABLE + 16, RDL_BUCKETS = 8192 };

enum { RDL_SMALL_DEPTH = 4, RDL_FULL_DEPTH = 8 };

/* A search of float32 inputs in one step. An input's *key* is its magnitude's bits less `floor`,
 * held within 1..`ceiling` (0 for a zero), and complemented if the sign bit is set. Keys that agree
 * above the lowest `shift` bits share a bucket, which holds at most one cut. The rank is then
 * (key + buckets[RDL_BUCKETS / 2 + (key >> shift)]) >> shift, the sum being unsigned. */
typedef struct rdl_codebook_index {
    int32_t floor, ceiling;
    int32_t shift; /* 0 if there is no index. */
    uint32_t buckets[RDL_BUCKETS];
} rdl_codebook_index;

struct rdl_codebook {
    /* The bits of each row's items, for 32-bit and for 64-bit lanes. */
    _Alignas(64) uint32_t narrow[RDL_ROWS][RDL_ROW_SIZE];
    uint64_t wide[RDL_ROWS][RDL_ROW_SIZE];
    int32_t value_count;
    uint32_t zero_code; /* The code that 0 takes under rounding to nearest. */
    bool small;         /* The trees have RDL_SMALL_DEPTH levels, and the rows fit registers. */
    bool ascending;     /* Every code equals its rank. */
    rdl_codebook_index index;
};

/* Needs the default floating-point environment. */
void rdl_codebook_build(const rdl_cast *cast, rdl_codebook *codebook);

double rdl_codebook_value(const rdl_codebook *codebook, int64_t rank);

#endif
