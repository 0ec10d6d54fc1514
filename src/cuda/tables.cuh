/* The passes before and after a transform by table. */
#ifndef RDL_CUDA_TABLES_CUH
#define RDL_CUDA_TABLES_CUH

#include "cuda/search.cuh"

DEVICE void upload(const rdl_cuda_upload &job) {
    for (int64_t i = first_item(); i < job.count; i += item_step())
        job.target[i] = job.words[i];
}

DEVICE void find(const rdl_cuda_job &job) {
    for (int64_t unit = first_item(); unit < job.units; unit += item_step()) {
        const unit_place at = unit_at(job, unit, job.units);
        narrow::unit u = {};
        load_unit(job.source, job.dtype, at.index, at.count, u);
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
            const float x = u.values[i];
            if ((job.refuse_nan && narrow::v_is_nan(x)) ||
                (job.refuse_infinity && narrow::v_is_infinite(x)))
                atomicMin(job.refused, (unsigned long long)(at.index + i));
        }
    }
}

/* The table starts as zeros. */
DEVICE void measure(const rdl_cuda_job &job) {
    const rdl_cuda_level &level = job.level;
    const rdl_scale_rule rule = level.scheme.scale;
    for (int64_t unit = first_item(); unit - threadIdx.x < job.units; unit += item_step()) {
        const unit_place at = unit_at(job, unit, job.units);
        narrow::unit u = {};
        group_place first = {-1, 0};
        extreme_keys keys = {0, 0};
        if (at.count > 0) {
            load_unit(job.source, job.dtype, at.index, at.count, u);
            first = group_at(level.grouping, at.index);
        }
        if (at.count > 0 && job.units_share_groups) {
            keys = measure_unit(rule, u, at.count, first.place);
        } else {
            UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) {
                if (i >= at.count) continue;
                const group_place own = group_at(level.grouping, at.index + i);
                extreme_keys one = {0, 0};
                measure_value(rule, u.values[i], own.place, one);
                raise_keys(&level.entries[own.group], one);
            }
        }
        const bool shared =
            __all_sync(WHOLE_WARP, first.group == __shfl_sync(WHOLE_WARP, first.group, 0));
        if (shared) merge_in_warp(rule, WARP, keys);
        if (at.count > 0 && (!shared || threadIdx.x % WARP == 0))
            raise_keys(&level.entries[first.group], keys);
    }
}

/* The value behind a key of a rule with offsets. A group without values has none, and reads 0. */
DEVICE double value_of_key(extreme_key key) {
    const uint32_t ordered = (uint32_t)(key >> 32);
    return key == 0 ? 0 : narrow::v_real(ordered ^ (ordered >> 31 ? 1U << 31 : UINT32_MAX));
}

DEVICE void offsets(const rdl_cuda_offsets &job) {
    if (is_refused(job.refused)) return;
    rdl_scheme scheme = job.scheme;
    scheme.offset_format = &job.format;
    rdl_scale_batch batch = {&scheme, job.dtype, sizeof(double), 1};
    wide::offset_state state;
    wide::offset_state_prepare(&state, &batch);
    for (int64_t index = first_item(); index < job.groups; index += item_step()) {
        rdl_cuda_entry *entry = &job.entries[index];
        uint32_t codes[wide::UNROLL] = {};
        batch.scaling.addend = &job.offsets[index].addend;
        batch.scaling.offset = &job.offsets[index].offset;
        batch.offset_codes = codes;
        if (job.decoding) {
            codes[0] = read_code(job.plane, index);
            wide::decode_offsets(&state, &batch);
            continue;
        }
        double above = value_of_key(entry->keys.above), below = value_of_key(entry->keys.below);
        batch.extremes = {&above, &below};
        wide::compute_offsets(&state, &batch);
        if (job.plane.bits) write_code(job.plane, index, codes[0]);
        entry->keys = {(extreme_key)(narrow::v_bits((float)above) & INT32_MAX) << 32, 0};
    }
}

DEVICE void scales(const rdl_cuda_scales &job) {
    if (is_refused(job.refused)) return;
    const rdl_cuda_level &level = job.level;
    for (int64_t index = first_item(); index < level.grouping.groups; index += item_step()) {
        rdl_cuda_entry *entry = &level.entries[index];
        rdl_cuda_entry *outer =
            job.outer ? job.outer + group_at(job.outer_grouping, index).group : nullptr;
        group_scale group = {};
        if (job.step != RDL_CUDA_DECODE) {
            if (job.is_outer) group.above = wide::v_real(entry->keys.above);
            if (!job.is_outer)
                group = extremes_of(level.scheme.scale, {entry->keys.above, entry->keys.below});
        }
        if (job.step == RDL_CUDA_RAW) {
            scale_group(level, RDL_CUDA_RAW, group);
            raise_key(&outer->keys.above, wide::v_bits(group.raw));
            continue;
        }
        if (level.searches) group.above = next_magnitude(job, level.searches[index], group.above);
        if (outer) group.outer = outer->scaling.scale;
        settle_group(level, job.step, index, group);
        entry->scaling = {group.divisor, group.scale};
        if (level.zeros) level.zeros[index] = group.zero_point;
    }
}

DEVICE void pack(const rdl_cuda_pack &job) {
    if (is_refused(job.refused)) return;
    for (int64_t unit = first_item(); unit * RDL_CUDA_UNIT < job.plane.count; unit += item_step()) {
        const int64_t index = unit * RDL_CUDA_UNIT;
        const int count = (int)rdl_min(RDL_CUDA_UNIT, job.plane.count - index);
        uint32_t codes[RDL_CUDA_UNIT];
        UNROLLED for (int i = 0; i < RDL_CUDA_UNIT; i++) codes[i] =
            i < count ? job.codes[index + i] : 0;
        write_unit(job.plane, {index, 0, unit, count}, codes);
    }
}

#endif
