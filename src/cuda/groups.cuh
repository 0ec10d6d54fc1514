/* Measuring groups, and working out one group's scale. */
#ifndef RDL_CUDA_GROUPS_CUH
#define RDL_CUDA_GROUPS_CUH

#include "cuda/planes.cuh"

typedef unsigned long long extreme_key;

constexpr int WARP = 32;
#define WHOLE_WARP 0xFFFFFFFFU

/* A value's group, and its place there in row-major order. */
struct group_place {
    int64_t group, place;
};

DEVICE group_place group_at(const rdl_cuda_groups &g, int64_t index) {
    if (g.groups == 1) return {0, index};
    const int64_t row = index < g.width ? 0 : index / g.width, column = index - row * g.width;
    const int64_t run = column / g.length, inside = column - run * g.length;
    if (g.band == 1) return {row * g.runs_per_row + run, inside};
    const int64_t matrix = row / g.height, top = row - matrix * g.height, band = top / g.band;
    return {(matrix * g.bands_per_matrix + band) * g.runs_per_row + run,
            (top - band * g.band) * g.length + inside};
}

struct extreme_keys {
    extreme_key above, below;
};

DEVICE extreme_key larger(extreme_key a, extreme_key b) { return a > b ? a : b; }

DEVICE void measure_value(rdl_scale_rule rule, float value, int64_t place, extreme_keys &keys) {
    const uint32_t bits = narrow::v_bits(value);
    if (rdl_rule_has(rule, RDL_RULE_OFFSETS)) {
        const uint32_t ordered = bits ^ (bits >> 31 ? UINT32_MAX : 1U << 31);
        keys.above = larger(keys.above, (extreme_key)ordered << 32 | 1);
        keys.below = larger(keys.below, (extreme_key)~ordered << 32 | 1);
        return;
    }
    const extreme_key key = (extreme_key)(bits & INT32_MAX) << 32 | (uint32_t)~place;
    if (rdl_rule_has(rule, RDL_RULE_SIGNS) && bits >> 31) {
        keys.below = larger(keys.below, key);
    } else {
        keys.above = larger(keys.above, key);
    }
}

DEVICE extreme_keys measure_unit(rdl_scale_rule rule, const narrow::unit &u, int count,
                                 int64_t place) {
    extreme_keys keys = {0, 0};
    if (rdl_rule_measures_below(rule)) {
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
            if (i < count) measure_value(rule, u.values[i], place + i, keys);
        }
        return keys;
    }
    uint32_t largest = 0;
    UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) largest =
        narrow::v_max_bits(largest, narrow::v_bits(narrow::v_abs(u.values[i])));
    return {(extreme_key)largest << 32, 0};
}

/* Merges the keys of each `lanes` neighbouring threads, a power of two. The whole warp calls it. */
DEVICE void merge_in_warp(rdl_scale_rule rule, int lanes, extreme_keys &keys) {
    for (int step = 1; step < lanes; step *= 2) {
        if (rdl_rule_measures_below(rule)) {
            keys.above = larger(keys.above, __shfl_xor_sync(WHOLE_WARP, keys.above, step));
            keys.below = larger(keys.below, __shfl_xor_sync(WHOLE_WARP, keys.below, step));
        } else {
            const uint32_t other = __shfl_xor_sync(WHOLE_WARP, (uint32_t)(keys.above >> 32), step);
            keys.above = larger(keys.above, (extreme_key)other << 32);
        }
    }
}

/* A look first spares most of the atomic operations. */
DEVICE void raise_key(extreme_key *key, extreme_key least) {
    if (least > *(volatile extreme_key *)key) atomicMax(key, least);
}

DEVICE void raise_keys(rdl_cuda_entry *entry, extreme_keys keys) {
    raise_key(&entry->keys.above, keys.above);
    if (keys.below != 0) raise_key(&entry->keys.below, keys.below);
}

/* One group, as the processor's kernels take a batch of them. */
struct group_scale {
    double above, below, outer;
    double divisor, scale, zero_point, raw;
    uint32_t code, zero_code;
};

DEVICE group_scale extremes_of(rdl_scale_rule rule, extreme_keys keys) {
    if (rdl_rule_has(rule, RDL_RULE_FIRST_LARGEST))
        keys = keys.above > keys.below ? extreme_keys{keys.above, 0} : extreme_keys{0, keys.below};
    group_scale group = {};
    group.above = narrow::v_real((uint32_t)(keys.above >> 32));
    group.below = narrow::v_real((uint32_t)(keys.below >> 32));
    /* A NaN must keep a clear sign bit, which a conversion does not promise. */
    group.above = wide::v_abs(group.above);
    group.below = wide::v_abs(group.below);
    return group;
}

/* `constants` are the level's. From a kernel's arguments they are read as they are needed, but from
 * memory all at once, into registers. `flat` promises that the level is the only one. */
DEVICE void scale_group(const rdl_cuda_level &level, const rdl_cuda_constants &constants, bool flat,
                        rdl_cuda_step step, group_scale &group) {
    rdl_scheme scheme = level.scheme;
    scheme.scale_format = &level.format;
    /* A copy that pointed into itself could not live in registers. */
    const wide::scale_state *given = (const wide::scale_state *)(const void *)&constants;
    wide::scale_state state = *given;
    state.cast.element.codebook = level.format.cast.element.codebook;
    state.format.cast = &given->cast;
    state.format.floats.element = &given->cast.element;
    uint32_t codes[wide::UNROLL] = {group.code}, zero_codes[wide::UNROLL] = {group.zero_code};
    state.nested &= !flat;
    rdl_scale_batch &batch = state.batch;
    batch.scheme = &scheme;
    batch.real_size = sizeof(double);
    batch.count = 1;
    batch.extremes = {&group.above, &group.below};
    batch.scaling = {&group.divisor, &group.scale, &group.zero_point};
    batch.outer = {nullptr, &group.outer};
    batch.codes = codes;
    batch.zero_codes = zero_codes;
    if (step == RDL_CUDA_RAW) wide::raw_scales(&state, &group.raw);
    if (step == RDL_CUDA_COMPUTE) wide::compute_scales(&state);
    if (step == RDL_CUDA_DECODE) wide::decode_scales(&state);
    /* The codes of the padding, which follow, are zeros. */
    group.code = codes[0];
    group.zero_code = zero_codes[0];
}

DEVICE void scale_group(const rdl_cuda_level &level, rdl_cuda_step step, group_scale &group) {
    scale_group(level, level.state, false, step, group);
}

/* Decodes the scaling, or computes it from the extremes and, but in a trial, stores its codes. */
DEVICE void settle_group(const rdl_cuda_level &level, rdl_cuda_step step, int64_t index,
                         group_scale &group) {
    if (step == RDL_CUDA_DECODE) {
        group.code = read_code(level.scales, index);
        if (level.zero_points.bits) group.zero_code = read_code(level.zero_points, index);
        scale_group(level, RDL_CUDA_DECODE, group);
        return;
    }
    scale_group(level, RDL_CUDA_COMPUTE, group);
    if (step == RDL_CUDA_TRY) return;
    if (level.scales.bits) write_code(level.scales, index, group.code);
    if (level.zero_points.bits) write_code(level.zero_points, index, group.zero_code);
}

#endif
