/* Reading groups: their extremes, their special values, and one entry of theirs for each value. */
#ifndef RDL_KERNELS_REDUCE_MEASURE_H
#define RDL_KERNELS_REDUCE_MEASURE_H

#include "kernels/kernels.h"
#include "kernels/reduce/range.h"
#include "math/dtype.h"

enum {
    SHORT_RUN = 64,       /* Up to this length, finding the next run costs as much as reading it. */
    FIND_LOOKAHEAD = 4096 /* Bytes. */
};

/* As signed integers, the bits of reals with a clear sign bit have the order of their values, with
 * NaN on top, and all others are negative. So each extreme is the largest of (bits & keep) ^ flip,
 * and zero. */
typedef struct measure_source {
    const char *values;
    int64_t count;
    word keep, flip;
    bool from_memory;
} measure_source;

LANE_INLINE vbits measure_key(measure_source source, vreal x) {
    return (v_bits(x) & source.keep) ^ source.flip;
}

/* Fewer than LANES values at `index`, and zeros after them. */
LANE_INLINE vreal load_short(const char *values, int64_t count, int64_t index, int64_t length,
                             rdl_dtype dtype) {
    if (index + LANES <= count) {
        const vbits inside = v_less_bits(v_lane_index(), v_splat_bits((word)length));
        return v_keep(inside, load_values(values, index, dtype));
    }
    vreal padded = v_splat(0);
    const int64_t size = rdl_dtype_size(dtype);
    memcpy(&padded, values + index * size, (size_t)(length * size));
    return load_values((const char *)&padded, 0, dtype);
}

/* Lanes whose largest is the run's extreme. The last vector may overlap the one before it. */
LANE_INLINE vbits measure_run(measure_source source, rdl_dtype dtype, int64_t index,
                              int64_t length) {
    vbits largest = v_splat_bits(0);
    if (length <= 0) return largest;
    if (length < LANES) {
        const vreal x = load_short(source.values, source.count, index, length, dtype);
        return v_max_bits(largest, measure_key(source, x));
    }
    const int64_t last = index + length - LANES;
    for (; index + CHUNK <= last + LANES; index += CHUNK) {
        vreal x[UNROLL];
        if (source.from_memory)
            prefetch_across_pages(source.values + index * rdl_dtype_size(dtype), sizeof x);
        load_chunk_of(x, source.values, index, dtype);
        const vbits low = v_max_bits(measure_key(source, x[0]), measure_key(source, x[1]));
        const vbits high = v_max_bits(measure_key(source, x[2]), measure_key(source, x[3]));
        largest = v_max_bits(largest, v_max_bits(low, high));
    }
    for (; index < last + LANES; index += LANES) {
        const vreal x = load_values(source.values, rdl_min(index, last), dtype);
        largest = v_max_bits(largest, measure_key(source, x));
    }
    return largest;
}

/* The extremes of LANES runs of `length`. Each is read from `index` on, in steps of `length`, and
 * its first vector counts only in the lanes that are `inside`. */
LANE_INLINE vbits measure_block(measure_source source, rdl_dtype dtype, int64_t index,
                                int64_t length, vbits inside) {
    vbits largest[LANES];
    UNROLLED for (int64_t run = 0; run < LANES; run++) {
        const vreal x = load_values(source.values, index + run * length, dtype);
        largest[run] = measure_key(source, x) & inside;
        if (source.keep & SIGN_BIT) largest[run] = v_max_bits(largest[run], v_splat_bits(0));
    }
    for (int64_t i = LANES; i < length; i += LANES) {
        const int64_t first = index + rdl_min(i, length - LANES);
        UNROLLED for (int64_t run = 0; run < LANES; run++) {
            const vreal x = load_values(source.values, first + run * length, dtype);
            largest[run] = v_max_bits(largest[run], measure_key(source, x));
        }
    }
    return v_max_across(largest);
}

/* Runs of one length: a block of them or more, and two if they are shorter than a vector. Those are
 * read with the values after them in the first block, and from then on with the values before them.
 * The last block may overlap the one before it. */
LANE_INLINE void measure_even(measure_source source, rdl_dtype dtype, int64_t length, int64_t runs,
                              real *out) {
    const int64_t spare = rdl_max(0, LANES - length);
    const vbits first_lanes = v_less_bits(v_lane_index(), v_splat_bits((word)length));
    const vbits last_lanes = ~v_less_bits(v_lane_index(), v_splat_bits((word)spare));
    for (int64_t next = 0; next < runs; next += LANES) {
        const int64_t run = rdl_min(next, runs - LANES);
        const int64_t index = run == 0 ? 0 : run * length - spare;
        const vbits inside = spare == 0 ? ~v_splat_bits(0) : run == 0 ? first_lanes : last_lanes;
        for (int64_t i = 0; source.from_memory && i < LANES * length; i += CHUNK) {
            prefetch_across_pages(source.values + (index + i) * rdl_dtype_size(dtype),
                                  sizeof(vreal[UNROLL]));
        }
        v_store_bits(out + run, measure_block(source, dtype, index, length, inside));
    }
}

/* How many whole runs lie ahead in this row. Usually that is all of them. */
LANE_INLINE int64_t count_even_runs(rdl_runs runs) {
    if (runs.run_left != runs.length) return 0;
    return rdl_min(runs.count, runs.row_left) / runs.length;
}

/* Each value is a run of its own. */
LANE_INLINE void measure_singles(measure_source source, rdl_dtype dtype, real *out) {
    for (int64_t i = 0; i < source.count; i += LANES) {
        const vreal x = i + LANES <= source.count
                            ? load_values(source.values, i, dtype)
                            : load_short(source.values, source.count, i, source.count - i, dtype);
        v_store_bits(out + i, v_max_bits(measure_key(source, x), v_splat_bits(0)));
    }
}

LANE_INLINE void measure_runs(measure_source source, rdl_dtype dtype, rdl_runs runs, real *out) {
    if (runs.length == 1) {
        measure_singles(source, dtype, out);
        return;
    }
    int64_t index = 0;
    const int64_t even = LANES > 1 && runs.length <= SHORT_RUN ? count_even_runs(runs) : 0;
    if (even >= (runs.length < LANES ? 2 * LANES : LANES)) {
        if (runs.length == 16) {
            measure_even(source, dtype, 16, even, out);
        } else if (runs.length == 32) {
            measure_even(source, dtype, 32, even, out);
        } else {
            measure_even(source, dtype, runs.length, even, out);
        }
        index = even * runs.length;
        out += even;
        runs.run_left = index; /* Step over them all at once. */
        rdl_runs_next(&runs);
    }
    for (; runs.count > 0; out += LANES) {
        vbits largest[LANES];
        for (int run = 0; run < LANES; run++) {
            const int64_t length = rdl_runs_next(&runs);
            largest[run] = measure_run(source, dtype, index, length);
            index += length;
        }
        v_store_bits(out, v_max_across(largest));
    }
}

LANE_INLINE void measure_any(measure_source source, rdl_dtype dtype, rdl_runs runs, real *out) {
    if (dtype == RDL_FLOAT32) {
        measure_runs(source, RDL_FLOAT32, runs, out);
    } else if (LANE_BITS == 64 && dtype == RDL_FLOAT64) {
        measure_runs(source, RDL_FLOAT64, runs, out);
    } else if (dtype == RDL_BFLOAT16) {
        measure_runs(source, RDL_BFLOAT16, runs, out);
    } else {
        measure_runs(source, RDL_FLOAT16, runs, out);
    }
}

static void measure_side(const char *values, rdl_dtype dtype, rdl_runs runs, bool from_memory,
                         word flip, real *out) {
    measure_any((measure_source){values, runs.count, ~(word)0, flip, from_memory}, dtype, runs,
                out);
}

LANE_INLINE word word_at(const void *reals, int64_t index) {
    word bits;
    memcpy(&bits, (const real *)reals + index, sizeof bits);
    return bits;
}

LANE_INLINE void set_word(void *reals, int64_t index, word bits) {
    memcpy((real *)reals + index, &bits, sizeof bits);
}

/* Whether the first value from `index` with this magnitude, which exists, is negative. */
static bool first_is_negative(const char *values, rdl_dtype dtype, int64_t count, int64_t index,
                              word magnitude) {
    for (;; index += LANES) {
        const vreal x = load_short(values, count, index, rdl_min(LANES, count - index), dtype);
        for (int lane = 0; lane < LANES; lane++) {
            const word bits = word_at(&x, lane);
            if ((bits & ~SIGN_BIT) == magnitude) return bits != magnitude;
        }
    }
}

/* Leaves each run only the side that holds its first largest magnitude. */
static void measure_keep_first(const char *values, rdl_dtype dtype, rdl_runs runs,
                               rdl_extremes out) {
    const int64_t count = runs.count;
    const int64_t even = count_even_runs(runs);
    int64_t run = 0;
    /* Until the two sides tie, the larger wins. */
    for (; run + LANES <= even; run += LANES) {
        real *above = (real *)out.above + run, *below = (real *)out.below + run;
        const vbits a = v_load_bits(above), b = v_load_bits(below), negative = v_less_bits(a, b);
        if (v_any(V_MASK(a == b) & V_MASK(a != 0))) break;
        v_store_bits(above, a & ~negative);
        v_store_bits(below, b & negative);
    }
    if (run > 0) {
        runs.run_left = run * runs.length; /* Step over them all at once. */
        rdl_runs_next(&runs);
    }
    for (; runs.count > 0; run++, rdl_runs_next(&runs)) {
        const word above = word_at(out.above, run), below = word_at(out.below, run);
        bool negative = below > above;
        if (below == above && above != 0) {
            negative = first_is_negative(values, dtype, count, count - runs.count, above);
        }
        const word mask = (word)0 - negative;
        set_word(out.above, run, above & ~mask);
        set_word(out.below, run, below & mask);
    }
}

static void kernel_measure(rdl_scale_rule rule, const void *values, rdl_dtype dtype, rdl_runs runs,
                           bool from_memory, rdl_extremes out) {
    if (rdl_rule_has(rule, RDL_RULE_OFFSETS)) {
        measure_range(values, dtype, runs, out);
        return;
    }
    if (!rdl_rule_has(rule, RDL_RULE_SIGNS)) {
        measure_any((measure_source){values, runs.count, ~SIGN_BIT, 0, from_memory}, dtype, runs,
                    out.above);
        return;
    }
    measure_side(values, dtype, runs, from_memory, 0, out.above);
    measure_side(values, dtype, runs, false, SIGN_BIT, out.below);
    if (rdl_rule_has(rule, RDL_RULE_FIRST_LARGEST)) measure_keep_first(values, dtype, runs, out);
}

static void merge_side(real *into, const real *from, int64_t count) {
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        v_store_bits(into + i, v_max_bits(v_load_bits(into + i), v_load_bits(from + i)));
    }
    for (; i < count; i++) {
        if (word_at(from, i) > word_at(into, i)) set_word(into, i, word_at(from, i));
    }
}

static void kernel_merge(rdl_scale_rule rule, rdl_extremes into, rdl_extremes from, int64_t count) {
    if (rdl_rule_has(rule, RDL_RULE_OFFSETS)) {
        merge_range_side(into.above, from.above, count);
        merge_range_side(into.below, from.below, count);
        return;
    }
    if (!rdl_rule_has(rule, RDL_RULE_FIRST_LARGEST)) {
        merge_side(into.above, from.above, count);
        if (rdl_rule_has(rule, RDL_RULE_SIGNS)) merge_side(into.below, from.below, count);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        const word above = word_at(from.above, i), below = word_at(from.below, i);
        if ((above | below) > (word_at(into.above, i) | word_at(into.below, i))) {
            set_word(into.above, i, above);
            set_word(into.below, i, below);
        }
    }
}

/* Whole blocks of LANES runs, while they last. A block fills `repeats` vectors, each a shuffle of
 * its entries: stores that overlap are several times slower. Returns the runs done. */
LANE_INLINE int64_t spread_even(const real *entries, int64_t runs, int64_t repeats, real *target) {
    enum { POINT = 20 }; /* Enough bits for every quotient in a block of short runs to be exact. */
    const word inverse = ((word)1 << POINT) / (word)repeats + 1;
    int64_t run = 0;
    for (; run + LANES <= runs; run += LANES) {
        word table[16] = {0};
        memcpy(table, entries + run, sizeof(vreal));
        vbits place = v_lane_index() * inverse;
        for (int64_t k = 0; k < repeats; k++, target += LANES, place += LANES * inverse)
            v_store_bits(target, v_lookup(table, place >> POINT, LANES));
    }
    return run;
}

static void kernel_spread(const void *reals, rdl_runs runs, int shift, void *out) {
    if (runs.length == 1) {
        memcpy(out, reals, (size_t)runs.count * sizeof(real));
        return;
    }
    const bool shuffles = LANE_BITS == 32 && LANES > 1 && runs.length >> shift <= SHORT_RUN;
    real *target = out;
    for (const real *entry = reals; runs.count > 0;) {
        if (shuffles && runs.run_left == runs.length &&
            rdl_min(runs.count, runs.row_left) >= LANES * runs.length) {
            const int64_t repeats = runs.length >> shift;
            const int64_t done = spread_even(entry, count_even_runs(runs), repeats, target);
            entry += done;
            target += done * repeats;
            runs.run_left = done * runs.length; /* Step over them all at once. */
            rdl_runs_next(&runs);
            continue;
        }
        const int64_t repeats = (rdl_runs_next(&runs) + ((int64_t)1 << shift) - 1) >> shift;
        const vbits bits = v_splat_bits(word_at(entry++, 0));
        for (int64_t i = 0; i < repeats; i += LANES)
            v_store_bits(target + i, bits);
        target += repeats;
    }
}

LANE_INLINE vbits find_mask(vreal x, bool nan, bool infinity) {
    return (v_is_nan(x) & ((word)0 - nan)) | (v_is_infinite(x) & ((word)0 - infinity));
}

/* The start of the first chunk from `index` that is not all finite, or not whole. */
LANE_INLINE int64_t skip_finite(const char *values, rdl_dtype dtype, int64_t index, int64_t count) {
    const int64_t size = rdl_dtype_size(dtype);
    for (; index + CHUNK <= count; index += CHUNK) {
        vreal x[UNROLL];
        vbits largest = v_splat_bits(0);
        prefetch(values + index * size, FIND_LOOKAHEAD, UNROLL * sizeof(vreal));
        load_chunk(x, values, index, dtype);
        UNROLLED for (int k = 0; k < UNROLL; k++) largest =
            v_max_bits(largest, v_bits(v_abs(x[k])));
        if (v_any(v_is_special(v_real(largest)))) break;
    }
    return index;
}

static int64_t kernel_find(const void *values, rdl_dtype dtype, int64_t count, bool nan,
                           bool infinity) {
    for (int64_t index = 0; index < count;) {
        index = skip_finite(values, dtype, index, count);
        for (const int64_t end = rdl_min(count, index + CHUNK); index < end; index += LANES) {
            const vreal x = load_short(values, count, index, rdl_min(LANES, count - index), dtype);
            const vbits found = find_mask(x, nan, infinity);
            for (int lane = 0; v_any(found); lane++) {
                if (word_at(&found, lane)) return index + lane;
            }
        }
    }
    return -1;
}

#endif
