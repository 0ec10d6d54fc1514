/* A tile of an optimizer's states, from codes to registers and back. The loops over the moments
 * stay loops, so that each cast is compiled once. */
#ifndef RDL_CUDA_MOMENTS_CUH
#define RDL_CUDA_MOMENTS_CUH

#include "cuda/transform.cuh"

/* After the line above, which makes the C headers fit for C++. */
#include "cuda/step_job.h"

#define ROLLED _Pragma("unroll 1")

/* Values [first, first + count) of a parameter, and this thread's unit of them. */
struct step_tile {
    const rdl_cuda_step_job &job;
    const rdl_cuda_parameter &parameter;
    int64_t first;
    int count;
    unit_place at;
};

/* A unit's moments, and after them its weights. */
enum { WEIGHTS = RDL_MOMENTS };
struct step_values {
    float rows[RDL_MOMENTS + 1][RDL_CUDA_UNIT];
};

/* Indexing by a variable would move the rows from registers to memory. */
DEVICE void get_row(const step_values &values, int row, narrow::unit &u) {
    UNROLLED for (int i = 0; i <= WEIGHTS; i++) {
        UNROLLED for (int k = 0; k < RDL_CUDA_UNIT; k++) {
            u.values[k] = i == row ? values.rows[i][k] : u.values[k];
        }
    }
}

DEVICE void set_row(step_values &values, int row, const narrow::unit &u) {
    UNROLLED for (int i = 0; i <= WEIGHTS; i++) {
        UNROLLED for (int k = 0; k < RDL_CUDA_UNIT; k++) {
            values.rows[i][k] = i == row ? u.values[k] : values.rows[i][k];
        }
    }
}

/* Of each group: the scale to decode it or the divisor to encode it, and its zero point. */
template <typename L> struct tile_scaling {
    decltype(+L::unit::values[0]) factors[RDL_MOMENTS][RDL_CUDA_THREADS],
        zero_points[RDL_MOMENTS][RDL_CUDA_THREADS];
};

/* At a group's first unit, and at each further warp's: extremes, and then the group's codes. */
union group_slot {
    extreme_keys keys;
    uint32_t codes[RDL_CUDA_STATE_PARTS];
};
typedef group_slot tile_slots[RDL_MOMENTS][RDL_CUDA_THREADS];

DEVICE int part_bits(const rdl_cuda_level &level, int part) {
    if (part == RDL_PART_SCALES) return level.format.cast.element.bits;
    const bool stored = part == RDL_PART_CODES || rdl_scheme_stores_zero_points(&level.scheme);
    return stored ? level.scheme.cast.element.bits : 0;
}

/* The tile's own scales or zero points, which begin at a whole byte. */
DEVICE rdl_plane group_plane(const step_tile &tile, int moment, int part) {
    const int bits = part_bits(tile.job.coders[moment].level, part);
    const int64_t group = tile.first / RDL_CUDA_UNIT >> tile.job.moments[moment].shift;
    return {RDL_PLANE_PACKED, tile.parameter.states[moment][part] + group * bits / 8, bits};
}

DEVICE int groups_in(const step_tile &tile, int moment) {
    const rdl_cuda_moment &form = tile.job.moments[moment];
    return form.grouped ? ((tile.count - 1) / RDL_CUDA_UNIT >> form.shift) + 1 : 0;
}

/* The group whose scale this thread works out. Each moment starts in another warp. */
DEVICE int own_group(int moment) {
    return (int)(threadIdx.x + (unsigned)moment * WARP) % RDL_CUDA_THREADS;
}

template <typename L> DEVICE void decode_scaling(const step_tile &tile, tile_scaling<L> &out) {
    using real = decltype(+out.factors[0][0]);
    ROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
        const int own = own_group(i);
        if (own >= groups_in(tile, i)) continue;
        const rdl_plane zero_points = group_plane(tile, i, RDL_PART_ZERO_POINTS);
        group_scale group = {};
        group.code = read_code(group_plane(tile, i, RDL_PART_SCALES), own);
        if (zero_points.bits) group.zero_code = read_code(zero_points, own);
        scale_group(tile.job.coders[i].level, tile.job.moments[i].scale_state, true,
                    RDL_CUDA_DECODE, group);
        out.factors[i][own] = (real)group.scale;
        out.zero_points[i][own] = (real)group.zero_point;
    }
}

/* The whole block calls it. */
DEVICE void measure_moments(const step_tile &tile, const step_values &values, tile_slots &slots) {
    ROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
        if (!tile.job.moments[i].grouped) continue;
        const rdl_scale_rule rule = tile.job.coders[i].level.scheme.scale;
        const int lanes = (int)rdl_min(WARP, 1 << tile.job.moments[i].shift);
        narrow::unit u = {};
        get_row(values, i, u);
        extreme_keys keys = measure_unit(rule, u, RDL_CUDA_UNIT, threadIdx.x * RDL_CUDA_UNIT);
        merge_in_warp(rule, lanes, keys);
        if (((int)threadIdx.x & (lanes - 1)) == 0) slots[i][threadIdx.x].keys = keys;
    }
}

template <typename L>
DEVICE void compute_scaling(const step_tile &tile, tile_slots &slots, tile_scaling<L> &out) {
    using real = decltype(+out.factors[0][0]);
    ROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
        const int own = own_group(i), units = 1 << tile.job.moments[i].shift;
        if (own >= groups_in(tile, i)) continue;
        const rdl_cuda_level &level = tile.job.coders[i].level;
        group_slot *slot = slots[i] + own * units;
        extreme_keys keys = {0, 0};
        ROLLED for (int k = 0; k < units; k += WARP) {
            keys = {larger(keys.above, slot[k].keys.above), larger(keys.below, slot[k].keys.below)};
        }
        group_scale group = extremes_of(level.scheme.scale, keys);
        scale_group(level, tile.job.moments[i].scale_state, true, RDL_CUDA_COMPUTE, group);
        out.factors[i][own] = (real)group.divisor;
        out.zero_points[i][own] = (real)group.zero_point;
        slot->codes[RDL_PART_SCALES] = group.code;
        slot->codes[RDL_PART_ZERO_POINTS] = group.zero_code;
    }
}

/* Codes that share bytes are written a unit at a time. */
DEVICE void write_scaling(const step_tile &tile, int moment, const tile_slots &slots) {
    const int own = own_group(moment), groups = groups_in(tile, moment);
    const int shift = tile.job.moments[moment].shift, first = own * RDL_CUDA_UNIT;
    ROLLED for (int part = RDL_PART_SCALES; own < groups && part < RDL_CUDA_STATE_PARTS; part++) {
        const rdl_plane plane = group_plane(tile, moment, part);
        if (plane.bits % 8 == 0) {
            write_code(plane, own, slots[moment][own << shift].codes[part]);
        } else if (first < groups) {
            const int count = (int)rdl_min(RDL_CUDA_UNIT, groups - first);
            uint32_t codes[RDL_CUDA_UNIT];
            UNROLLED for (int k = 0; k < RDL_CUDA_UNIT; k++) {
                codes[k] = k < count ? slots[moment][(first + k) << shift].codes[part] : 0;
            }
            write_unit(plane, {first, 0, own, count}, codes);
        }
    }
}

/* cast_unit() on float32 values, whatever the lanes. */
DEVICE void cast_floats(narrow::cast_view view, transform_action action,
                        narrow::unit_scaling<false> &scaling, narrow::unit &u) {
    cast_unit(view, (narrow::span_action)action, scaling, u);
}

DEVICE void cast_floats(wide::cast_view view, transform_action action,
                        wide::unit_scaling<false> &scaling, narrow::unit &u) {
    wide::unit w;
    UNROLLED for (int k = 0; k < RDL_CUDA_UNIT; k++) {
        w.values[k] = wide::v_canonical(u.values[k]);
        w.codes[k] = u.codes[k];
        w.random[k] = u.random[k];
    }
    cast_unit(view, (wide::span_action)action, scaling, w);
    UNROLLED for (int k = 0; k < RDL_CUDA_UNIT; k++) {
        u.values[k] = narrow::v_canonical((float)w.values[k]);
        u.codes[k] = w.codes[k];
    }
}

template <typename L>
DEVICE void cast_row(const step_tile &tile, int row, const rdl_cuda_coder &coder,
                     transform_action action, const tile_scaling<L> &groups, narrow::unit &u) {
    typename L::template scaling<false> scaling;
    if (row != WEIGHTS && tile.job.moments[row].grouped) {
        const unsigned group = threadIdx.x >> tile.job.moments[row].shift;
        scaling.divisor[0] = scaling.scale[0] = groups.factors[row][group];
        scaling.zero_point[0] = groups.zero_points[row][group];
    } else {
        set_scaling(scaling, 0, coder.fixed[0], coder.fixed[1], coder.fixed[2]);
    }
    const unsigned flags = coder.flags | (coder.keep_positive ? narrow::KEEP_POSITIVE : 0);
    cast_floats(typename L::view{&coder.level.scheme, &coder.constants, flags}, action, scaling, u);
}

template <typename L>
DEVICE void read_moments(const step_tile &tile, const tile_scaling<L> &groups,
                         step_values &values) {
    ROLLED for (int i = 0; i < RDL_MOMENTS; i++) {
        if (!tile.job.moments[i].kept) continue;
        uint8_t *codes = tile.parameter.states[i][RDL_PART_CODES];
        narrow::unit u = {};
        if (tile.job.moments[i].in_place) {
            load_unit((const char *)codes, RDL_FLOAT32, tile.at.index, tile.at.count, u);
        } else {
            const rdl_cuda_coder &coder = tile.job.coders[i];
            read_unit({RDL_PLANE_PACKED, codes, part_bits(coder.level, RDL_PART_CODES)}, tile.at,
                      u.codes);
            cast_row(tile, i, coder, DECODE, groups, u);
        }
        set_row(values, i, u);
    }
}

#endif
