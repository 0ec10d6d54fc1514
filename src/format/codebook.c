#include "format/codebook.h"

#include <math.h>
#include <string.h>

/* A rank and the carry into it take the nine bits above the shift. */
enum { WIDEST_SHIFT = 23 };

enum { BINADE = 1 << 23 };

/* The distinct values in ascending order. */
typedef struct ranking {
    int count;
    float values[RDL_MAX_TABLE];
    uint32_t codes[RDL_MAX_TABLE]; /* As in RDL_ROW_CODES. */
} ranking;

static void rank_entries(const rdl_entries *entries, ranking *ranks) {
    ranks->count = 0;
    for (uint32_t code = 0; code < (uint32_t)entries->count; code++) {
        const float value = entries->values[code];
        int rank = ranks->count;
        while (rank > 0 && ranks->values[rank - 1] >= value)
            rank--;
        if (rank == ranks->count || ranks->values[rank] != value) {
            const size_t later = (size_t)(ranks->count++ - rank);
            memmove(ranks->values + rank + 1, ranks->values + rank, later * sizeof(float));
            memmove(ranks->codes + rank + 1, ranks->codes + rank, later * sizeof(uint32_t));
            ranks->values[rank] = value;
            ranks->codes[rank] = code;
        }
        ranks->codes[rank] = (ranks->codes[rank] & 255) | code << 8;
    }
}

static double just_below(double value) { return nextafter(value, -(double)INFINITY); }

static float float_at_most(double value) {
    const float nearest = (float)value;
    return (nearest > value ? nextafterf(nearest, -INFINITY) : nearest) + 0;
}

/* Between ranks `gap` and `gap` + 1, for float64 inputs; infinite if there is no such cut. */
static double cut_of(const ranking *ranks, rdl_rounding mode, int gap) {
    if (gap + 1 + (mode == RDL_ROUND_STOCHASTIC) >= ranks->count) return INFINITY;
    const float low = ranks->values[gap], high = ranks->values[gap + 1];
    float threshold = (float)(((double)low + (double)high) / 2);
    if (threshold == high) threshold = low;
    switch (mode) {
    case RDL_ROUND_NEAREST_AWAY:
        return threshold > 0 && threshold != low ? just_below(threshold) : threshold;
    case RDL_ROUND_UP: return low;
    case RDL_ROUND_DOWN: return just_below(high);
    case RDL_ROUND_STOCHASTIC: return high;
    case RDL_ROUND_TOWARD_ZERO: return fabsf(high) < fabsf(low) ? low : just_below(high);
    case RDL_ROUND_NEAREST:
    case RDL_ROUND_ODD: /* The parser refuses this and the next. */
    case RDL_ROUND_OFFSET_HALF_UP: break;
    }
    return threshold;
}

static void put_real(rdl_codebook *codebook, rdl_codebook_row row, int place, double value) {
    const float single = float_at_most(value);
    memcpy(&codebook->narrow[row][place], &single, sizeof single);
    memcpy(&codebook->wide[row][place], &value, sizeof value);
}

static int leaves_of(const rdl_codebook *codebook) {
    return 1 << (codebook->small ? RDL_SMALL_DEPTH : RDL_FULL_DEPTH);
}

static void plant_tree(rdl_codebook *codebook, rdl_codebook_row row, const ranking *ranks,
                       rdl_rounding mode) {
    const int leaves = leaves_of(codebook);
    for (int rank = 1; rank < leaves; rank++) {
        const int node = (leaves + rank) >> (__builtin_ctz((unsigned)rank) + 1);
        put_real(codebook, row, node, cut_of(ranks, mode, rank - 1));
    }
}

static int32_t magnitude_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & INT32_MAX;
}

static int32_t key_of(const rdl_codebook_index *index, float value) {
    int32_t key = magnitude_bits(value) - index->floor;
    if (key < 1) key = value != 0;
    return value < 0 ? ~key : key;
}

/* The cuts at 0 and just below it keep their meaning wherever the floor is. It lies a binade
 * below the others, so that they need no bucket in common. */
static void bound_keys(rdl_codebook_index *index, const float *cuts, int count) {
    int32_t least = INT32_MAX, most = 2;
    for (int i = 0; i < count; i++) {
        const int32_t bits = magnitude_bits(cuts[i]);
        if (bits > (cuts[i] < 0) && bits < least) least = bits;
        if (bits > most) most = bits;
    }
    index->floor = least > BINADE && least <= most ? least - BINADE : 0;
    index->ceiling = most + 1 - index->floor;
}

static void fill_buckets(rdl_codebook_index *index, const int32_t *keys, int count) {
    const int32_t shift = index->shift, last = index->ceiling >> shift;
    const uint32_t mask = (UINT32_C(1) << shift) - 1;
    int rank = 0;
    for (int32_t bucket = ~last; bucket <= last; bucket++) {
        uint32_t item = (uint32_t)(rank - bucket) << shift;
        /* A key past the cut carries into the rank. */
        if (rank < count && keys[rank] >> shift == bucket) item += ~(uint32_t)keys[rank++] & mask;
        index->buckets[RDL_BUCKETS / 2 + bucket] = item;
    }
}

static void build_index(rdl_codebook_index *index, const ranking *ranks, rdl_rounding mode) {
    float cuts[RDL_MAX_TABLE];
    int32_t keys[RDL_MAX_TABLE];
    int count = 0, shift = WIDEST_SHIFT;
    for (double cut; isfinite(cut = cut_of(ranks, mode, count)); count++)
        cuts[count] = float_at_most(cut);
    bound_keys(index, cuts, count);
    for (int i = 0; i < count; i++) {
        keys[i] = key_of(index, cuts[i]);
        while (i > 0 && shift > 0 && keys[i] >> shift == keys[i - 1] >> shift)
            shift--;
    }
    index->shift = index->ceiling >> shift < RDL_BUCKETS / 2 ? shift : 0;
    if (index->shift > 0) fill_buckets(index, keys, count);
}

void rdl_codebook_build(const rdl_cast *cast, rdl_codebook *codebook) {
    const rdl_entries *entries = cast->element.entries;
    ranking ranks = {0};
    rank_entries(entries, &ranks);
    memset(codebook, 0, sizeof *codebook);
    codebook->value_count = ranks.count;
    codebook->small = cast->element.bits <= RDL_SMALL_DEPTH;
    codebook->ascending = ranks.count == entries->count && ranks.count > 1;
    for (int i = 0; i <= leaves_of(codebook); i++) {
        const int rank = i < ranks.count ? i : ranks.count - 1;
        if (i < entries->count) put_real(codebook, RDL_ROW_ENTRIES, i, entries->values[i]);
        put_real(codebook, RDL_ROW_VALUES, i, ranks.values[rank]);
        codebook->wide[RDL_ROW_CODES][i] = codebook->narrow[RDL_ROW_CODES][i] = ranks.codes[rank];
        codebook->ascending &= (ranks.codes[rank] & 255) == (uint32_t)rank;
    }
    plant_tree(codebook, RDL_ROW_CUTS, &ranks, cast->rounding);
    plant_tree(codebook, RDL_ROW_NEAREST_CUTS, &ranks, RDL_ROUND_NEAREST);
    if (!codebook->small) build_index(&codebook->index, &ranks, cast->rounding);

    int rank = 0;
    while (cut_of(&ranks, RDL_ROUND_NEAREST, rank) < 0)
        rank++;
    codebook->zero_code = ranks.values[rank] < 0 ? ranks.codes[rank] >> 8 : ranks.codes[rank] & 255;
}

double rdl_codebook_value(const rdl_codebook *codebook, int64_t rank) {
    double value;
    memcpy(&value, &codebook->wide[RDL_ROW_VALUES][rank], sizeof value);
    return value;
}
