/* round, quantize and dequantize. Where groups are runs of whole units, a block measures, scales
 * and rounds a few at once, reading them again from its cache. Other groups go through a table. */
#ifndef RDL_CUDA_TRANSFORM_CUH
#define RDL_CUDA_TRANSFORM_CUH

#include "cuda/groups.cuh"
#include "cuda/random.cuh"

enum transform_action { ROUND, ENCODE, DECODE };
static_assert(ROUND == (int)wide::SPAN_ROUND && ENCODE == (int)wide::SPAN_ENCODE &&
              DECODE == (int)wide::SPAN_DECODE);

struct narrow_lanes {
    using unit = narrow::unit;
    using view = narrow::cast_view;
    using action = narrow::span_action;
    template <bool FINE> using scaling = narrow::unit_scaling<FINE>;
};

struct wide_lanes {
    using unit = wide::unit;
    using view = wide::cast_view;
    using action = wide::span_action;
    template <bool FINE> using scaling = wide::unit_scaling<FINE>;
};

DEVICE int64_t first_item() { return (int64_t)blockIdx.x * RDL_CUDA_THREADS + threadIdx.x; }
DEVICE int64_t item_step() { return (int64_t)gridDim.x * RDL_CUDA_THREADS; }

DEVICE bool is_refused(const unsigned long long *refused) { return refused && *refused != ~0ULL; }

/* From unit `end` on there are no values. */
DEVICE unit_place unit_at(const rdl_cuda_job &job, int64_t unit, int64_t end) {
    const int64_t row = job.width == job.count ? 0 : unit / job.units_per_row;
    const int64_t inside = unit - row * job.units_per_row, column = inside * RDL_CUDA_UNIT;
    return {row * job.width + column, row, inside,
            unit < end ? (int)rdl_min(RDL_CUDA_UNIT, job.width - column) : 0};
}

/* The tile of units from `first`. The whole block calls it; `scale` fills in a unit's scaling. */
template <typename L, bool FINE, typename Scale>
DEVICE void transform_tile(const rdl_cuda_job &job, transform_action action, int64_t first,
                           int64_t end, Scale scale) {
    const unit_place at = unit_at(job, first + threadIdx.x, end);
    typename L::unit u = {};
    if (at.count > 0 && action == DECODE) read_unit(job.codes, at, u.codes);
    if (at.count > 0 && action != DECODE) load_unit(job.source, job.dtype, at.index, at.count, u);
    const int bits = job.level.scheme.cast.random_bits;
    if (action != DECODE && bits > 0) {
        __shared__ tile_random tile;
        const int64_t start = unit_at(job, first, end).index;
        const uint32_t *draws = draw_tile(tile, job.seed_source ? *job.seed_source : job.seed,
                                          job.stream, job.offset + (uint64_t)start,
                                          (int)rdl_min(RDL_CUDA_TILE, job.count - start), bits);
        if (at.count > 0) take_draws(draws + (at.index - start), u.random);
    }
    if (at.count == 0) return;

    typename L::template scaling<FINE> scaling = {};
    scale(at, scaling);
    const typename L::view view = {&job.level.scheme, &job.constants, job.flags};
    if (action != DECODE && job.clipped) {
        cast_unit(view, (typename L::action)wide::SPAN_CLIPS, scaling, u);
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
            if (i < at.count) job.clipped[at.index + i] = (uint8_t)u.codes[i];
        }
    }
    cast_unit(view, (typename L::action)action, scaling, u);
    if (action == ENCODE) write_unit(job.codes, at, u.codes);
    if (action != ENCODE) store_unit(job.target, job.dtype, at.index, at.count, u);
}

template <typename Scaling>
DEVICE void set_scaling(Scaling &scaling, int i, double divisor, double scale, double zero_point) {
    using real = decltype(+scaling.scale[0]);
    scaling.divisor[i] = (real)divisor;
    scaling.scale[i] = (real)scale;
    scaling.zero_point[i] = (real)zero_point;
}

template <typename L, bool FINE>
DEVICE void transform_by_table(const rdl_cuda_job &job, transform_action action) {
    if (action == ENCODE && is_refused(job.refused)) return;
    const rdl_cuda_level &level = job.level;
    for (int64_t first = (int64_t)blockIdx.x * RDL_CUDA_THREADS; first < job.units;
         first += (int64_t)gridDim.x * RDL_CUDA_THREADS) {
        transform_tile<L, FINE>(job, action, first, job.units, [&](unit_place at, auto &scaling) {
            UNROLLED for (int i = 0; i < scaling.SIZE; i++) {
                if (!level.entries) {
                    set_scaling(scaling, i, job.fixed[0], job.fixed[1], job.fixed[2]);
                    continue;
                }
                const int64_t group =
                    group_at(level.grouping, at.index + rdl_min(i, at.count - 1)).group;
                const rdl_cuda_entry entry = level.entries[group];
                set_scaling(scaling, i, entry.scaling.divisor, entry.scaling.scale,
                            level.zeros ? level.zeros[group] : 0);
                if (!level.offsets) continue;
                scaling.addend[i] = (decltype(+scaling.scale[0]))level.offsets[group].addend;
                scaling.offset[i] = (decltype(+scaling.scale[0]))level.offsets[group].offset;
            }
        });
    }
}

/* The groups of a fused block, each of `units` units. */
struct block_groups {
    rdl_cuda_entry entries[RDL_CUDA_THREADS];
    float divisors[RDL_CUDA_THREADS], scales[RDL_CUDA_THREADS], zero_points[RDL_CUDA_THREADS];
};

DEVICE void measure_block(const rdl_cuda_job &job, block_groups &groups, int64_t first,
                          int64_t end) {
    const rdl_scale_rule rule = job.level.scheme.scale;
    const unsigned units = (unsigned)job.level.grouping.length / RDL_CUDA_UNIT;
    const unsigned lanes = (units & (0 - units)) < WARP ? units & (0 - units) : WARP;
    groups.entries[threadIdx.x].keys = {0, 0};
    __syncthreads();
    for (int64_t tile = first; tile < end; tile += RDL_CUDA_THREADS) {
        const unit_place at = unit_at(job, tile + threadIdx.x, end);
        const unsigned own = (unsigned)(tile - first) + threadIdx.x;
        narrow::unit u = {};
        if (at.count > 0) load_unit(job.source, job.dtype, at.index, at.count, u);
        extreme_keys keys = measure_unit(rule, u, at.count, own * RDL_CUDA_UNIT);
        merge_in_warp(rule, (int)lanes, keys);
        if (at.count > 0 && (own & (lanes - 1)) == 0)
            raise_keys(&groups.entries[own / units], keys);
    }
    __syncthreads();
}

DEVICE void transform_fused(const rdl_cuda_job &job, transform_action action) {
    if (action == ENCODE && is_refused(job.refused)) return;
    __shared__ block_groups groups;
    const rdl_cuda_level &level = job.level;
    const unsigned units = (unsigned)level.grouping.length / RDL_CUDA_UNIT, own = threadIdx.x;
    for (int64_t group = blockIdx.x * job.block_groups; group < level.grouping.groups;
         group += gridDim.x * job.block_groups) {
        const int64_t count = rdl_min(job.block_groups, level.grouping.groups - group);
        const int64_t first = group * units, end = rdl_min(job.units, first + count * units);
        if (action != DECODE) measure_block(job, groups, first, end);
        if (own < count) {
            group_scale one = {};
            if (action != DECODE)
                one = extremes_of(level.scheme.scale,
                                  {groups.entries[own].keys.above, groups.entries[own].keys.below});
            settle_group(level, action == DECODE ? RDL_CUDA_DECODE : RDL_CUDA_COMPUTE, group + own,
                         one);
            groups.divisors[own] = (float)one.divisor;
            groups.scales[own] = (float)one.scale;
            groups.zero_points[own] = (float)one.zero_point;
        }
        __syncthreads();
        for (int64_t tile = first; tile < end; tile += RDL_CUDA_THREADS) {
            transform_tile<narrow_lanes, false>(
                job, action, tile, end, [&](unit_place, auto &scaling) {
                    const unsigned i = ((unsigned)(tile - first) + own) / units;
                    scaling = {{groups.divisors[i]}, {groups.scales[i]}, {groups.zero_points[i]}};
                });
        }
        __syncthreads();
    }
}

#endif
