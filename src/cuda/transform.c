#include "cuda/transform.h"

#include <stddef.h>

#include "core/status.h"
#include "format/codebook.h"
#include "quantize/search.h"

enum { FUSED_VALUES = 8192, LONGEST_FUSED = 65536 };

/* A level of scales, with its part of the workspace. */
typedef struct level_plan {
    rdl_grouping grouping;
    rdl_cuda_entry *entries;
    double *zeros;
    rdl_cuda_search *searches;
    rdl_cuda_offset *offsets;
    uint32_t *codes[3]; /* Of scales, zero points and offsets that are packed afterwards. */
} level_plan;

typedef struct transform_plan {
    level_plan levels[2];
    rdl_codebook *codebooks[RDL_MAX_SCHEME_LEVELS];
} transform_plan;

static bool is_packed(const rdl_scheme *scheme) { return scheme->cast.element.bits % 8 != 0; }

static rdl_status plan_transform(const rdl_cuda_transform *transform, rdl_arena *arena,
                                 transform_plan *plan) {
    if (rdl_offset_is_nested(transform->scheme) || rdl_outer_scale_is_signed(transform->scheme)) {
        return RDL_INVALID("%.200s is not implemented on a GPU, which takes neither offsets with a "
                           "scale nor signed_max at the outer level",
                           transform->scheme->text);
    }
    rdl_shape shape = transform->shape;
    int64_t count = transform->count;
    int depth = 0;
    for (const rdl_scheme *scheme = transform->scheme; scheme;
         scheme = scheme->scale_format, depth++) {
        plan->codebooks[depth] =
            scheme->cast.element.codebook ? rdl_arena_take(arena, 1, sizeof(rdl_codebook)) : NULL;
        if (!rdl_scale_is_computed(scheme)) break;
        level_plan *level = &plan->levels[depth];
        const rdl_status status = rdl_grouping_make(scheme, shape, count, &level->grouping);
        if (status != RDL_OK) return status;
        if (rdl_rule_has(scheme->scale, RDL_RULE_FIRST_LARGEST) &&
            level->grouping.length * level->grouping.band > UINT32_MAX) {
            return RDL_INVALID("on a GPU, a group of %.200s holds fewer than 2^32 values",
                               scheme->text);
        }
        shape = rdl_grouping_scale_shape(&level->grouping);
        count = level->grouping.groups;
        const bool zeros = rdl_scheme_stores_zero_points(scheme);
        level->entries = rdl_arena_take(arena, count, sizeof *level->entries);
        level->searches = rdl_rule_has(scheme->scale, RDL_RULE_SEARCH) && !transform->decoding
                              ? rdl_arena_take(arena, count, sizeof *level->searches)
                              : NULL;
        level->zeros = zeros ? rdl_arena_take(arena, count, sizeof *level->zeros) : NULL;
        level->codes[0] = is_packed(scheme->scale_format) ? rdl_arena_take(arena, count, 4) : NULL;
        level->codes[1] = zeros && is_packed(scheme) ? rdl_arena_take(arena, count, 4) : NULL;
        if (!scheme->offset_format) continue;
        level->offsets = rdl_arena_take(arena, count, sizeof *level->offsets);
        level->codes[2] = is_packed(scheme->offset_format) ? rdl_arena_take(arena, count, 4) : NULL;
    }
    return RDL_OK;
}

rdl_status rdl_cuda_transform_size(const rdl_cuda_transform *transform, size_t *size) {
    rdl_arena arena = {0};
    transform_plan plan;
    const rdl_status status = plan_transform(transform, &arena, &plan);
    if (status == RDL_OK) *size = (size_t)arena.used;
    return status;
}

static void describe_level(const rdl_scheme *scheme, rdl_dtype dtype, rdl_cuda_level *level) {
    level->scheme = *scheme;
    if (!scheme->scale_format) return;
    level->format = *scheme->scale_format;
    rdl_cuda_prepare_scales(scheme, dtype, &level->state);
}

void rdl_cuda_describe(const rdl_scheme *scheme, rdl_dtype dtype, bool narrow, bool decoding,
                       rdl_cuda_job *job) {
    static const rdl_value_kernels doubles = {.real_size = sizeof(double)};
    rdl_scale_table table = {0};
    if (scheme->scale == RDL_SCALE_FIXED) {
        rdl_scale_table_fix(&(rdl_setup){.scheme = scheme, .dtype = dtype, .values = &doubles},
                            job->fixed, &table);
    }
    if (rdl_scheme_stores_zero_points(scheme)) table.scaling.zero_point = job->fixed;
    const rdl_span span = {.scheme = scheme, .dtype = dtype, .scaling = table.scaling};
    job->dtype = dtype;
    job->narrow = narrow;
    job->flags = (narrow ? rdl_cuda_prepare_span32 : rdl_cuda_prepare_span64)(&span, decoding,
                                                                              &job->constants);
    describe_level(scheme, dtype, &job->level);
}

void rdl_cuda_send_codebook(rdl_cuda_queue *queue, const rdl_codebook *book, bool narrow,
                            rdl_codebook *target) {
    const size_t rows = narrow ? offsetof(rdl_codebook, narrow) : offsetof(rdl_codebook, wide);
    const size_t rest = offsetof(rdl_codebook, value_count), index = offsetof(rdl_codebook, index);
    rdl_cuda_send(queue, (char *)target + rows, (const char *)book + rows,
                  narrow ? sizeof book->narrow : sizeof book->wide);
    rdl_cuda_send(queue, (char *)target + rest, (const char *)book + rest, index - rest);
    rdl_cuda_fill(queue, (char *)target + index, 0, offsetof(rdl_codebook_index, buckets));
}

static rdl_cuda_groups groups_of(const rdl_grouping *g) {
    return (rdl_cuda_groups){g->groups, g->width, g->length,          g->runs_per_row,
                             g->height, g->band,  g->bands_per_matrix};
}

static rdl_plane plane_at(const rdl_cuda_transform *transform, rdl_part part, uint32_t *unpacked) {
    if (!transform->storage) return (rdl_plane){0};
    rdl_plane plane = transform->storage->planes[part];
    if (!unpacked || transform->decoding) return plane;
    plane = rdl_plane_packed(32, plane.count, plane.count);
    plane.bytes = (uint8_t *)unpacked;
    return plane;
}

static void place_level(const rdl_cuda_transform *transform, const transform_plan *plan, int depth,
                        rdl_cuda_level *level) {
    const level_plan *own = &plan->levels[depth];
    level->scheme.cast.element.codebook = plan->codebooks[depth];
    if (!rdl_scale_is_computed(&level->scheme)) return;
    level->format.cast.element.codebook = plan->codebooks[depth + 1];
    level->grouping = groups_of(&own->grouping);
    level->entries = own->entries;
    level->zeros = own->zeros;
    level->offsets = own->offsets;
    level->searches = own->searches;
    level->scales =
        plane_at(transform, depth == 0 ? RDL_PART_SCALES : RDL_PART_OUTER_SCALES, own->codes[0]);
    if (depth == 0) level->zero_points = plane_at(transform, RDL_PART_ZERO_POINTS, own->codes[1]);
}

static int64_t blocks_for(int64_t items) { return rdl_ceil_div(items, RDL_CUDA_THREADS); }

static void search_scales(rdl_cuda_queue *queue, const rdl_scheme *scheme, const rdl_cuda_job *job,
                          rdl_cuda_scales scales) {
    const rdl_cuda_groups *groups = &job->level.grouping;
    const bool small = groups->length * groups->band <= RDL_CUDA_SMALL_GROUP;
    const rdl_cuda_kernel errors = job->narrow ? RDL_KERNEL_errors : RDL_KERNEL_errors_wide;
    rdl_trial trials[RDL_MOST_TRIALS];
    const int count = rdl_search_trials(scheme, trials);
    scales.step = RDL_CUDA_TRY;
    for (int i = 0; i < count; i++) {
        scales.factor = trials[i].factor;
        scales.begins_stage = trials[i].begins_stage;
        rdl_cuda_launch(queue, RDL_KERNEL_scales, blocks_for(groups->groups), &scales);
        rdl_cuda_launch(queue, errors, small ? blocks_for(groups->groups) : groups->groups, job);
    }
}

static void settle_offsets(rdl_cuda_queue *queue, const rdl_cuda_transform *transform,
                           const level_plan *own, const rdl_cuda_job *job) {
    const rdl_cuda_offsets offsets = {.scheme = *transform->scheme,
                                      .format = *transform->scheme->offset_format,
                                      .dtype = transform->dtype,
                                      .decoding = transform->decoding,
                                      .groups = own->grouping.groups,
                                      .plane = plane_at(transform, RDL_PART_OFFSETS, own->codes[2]),
                                      .entries = own->entries,
                                      .offsets = own->offsets,
                                      .refused = job->refused};
    rdl_cuda_launch(queue, RDL_KERNEL_offsets, blocks_for(offsets.groups), &offsets);
}

static void fill_table(rdl_cuda_queue *queue, const rdl_cuda_transform *transform,
                       const transform_plan *plan, const rdl_cuda_job *job) {
    const rdl_cuda_step step = transform->decoding ? RDL_CUDA_DECODE : RDL_CUDA_COMPUTE;
    const int64_t groups = job->level.grouping.groups;
    rdl_cuda_scales inner = {job->level, RDL_CUDA_RAW, .refused = job->refused};
    if (!transform->decoding) {
        rdl_cuda_fill(queue, job->level.entries, 0, (size_t)groups * sizeof(rdl_cuda_entry));
        rdl_cuda_launch(queue, RDL_KERNEL_measure, blocks_for(job->units), job);
    }
    if (job->level.offsets) settle_offsets(queue, transform, &plan->levels[0], job);
    if (rdl_scale_is_nested(transform->scheme)) {
        rdl_cuda_scales outer = {.step = step, .is_outer = true, .refused = job->refused};
        describe_level(transform->scheme->scale_format, RDL_FLOAT64, &outer.level);
        place_level(transform, plan, 1, &outer.level);
        inner.outer = outer.level.entries;
        inner.outer_grouping = outer.level.grouping;
        if (!transform->decoding) {
            rdl_cuda_fill(queue, inner.outer, 0,
                          (size_t)outer.level.grouping.groups * sizeof(rdl_cuda_entry));
            rdl_cuda_launch(queue, RDL_KERNEL_scales, blocks_for(groups), &inner);
        }
        rdl_cuda_launch(queue, RDL_KERNEL_scales, blocks_for(outer.level.grouping.groups), &outer);
    }
    if (job->level.searches) search_scales(queue, transform->scheme, job, inner);
    inner.step = step;
    rdl_cuda_launch(queue, RDL_KERNEL_scales, blocks_for(groups), &inner);
}

static void pack_scales(rdl_cuda_queue *queue, const rdl_storage *storage,
                        const transform_plan *plan, const rdl_cuda_job *job) {
    const uint32_t *const codes[RDL_PARTS] = {NULL, plan->levels[0].codes[0],
                                              plan->levels[0].codes[1], plan->levels[1].codes[0],
                                              plan->levels[0].codes[2]};
    for (int part = 0; part < RDL_PARTS; part++) {
        if (!codes[part]) continue;
        const rdl_cuda_pack pack = {codes[part], storage->planes[part], job->refused};
        rdl_cuda_launch(queue, RDL_KERNEL_pack,
                        blocks_for(rdl_ceil_div(pack.plane.count, RDL_CUDA_UNIT)), &pack);
    }
}

static void cut_into_units(const rdl_cuda_transform *transform, rdl_cuda_job *job) {
    const rdl_cuda_groups *groups = &job->level.grouping;
    if (transform->storage) job->codes = transform->storage->planes[RDL_PART_CODES];
    job->count = transform->count;
    job->width = transform->storage ? job->codes.width : rdl_max(1, job->count);
    job->units_per_row = rdl_ceil_div(job->width, RDL_CUDA_UNIT);
    job->units = job->count / job->width * job->units_per_row;
    job->units_share_groups = groups->groups <= 1 ||
                              (job->width == job->count && groups->length % RDL_CUDA_UNIT == 0 &&
                               (groups->width == job->count || groups->width % RDL_CUDA_UNIT == 0));
}

static bool can_fuse(const rdl_cuda_transform *transform, const rdl_cuda_job *job) {
    const rdl_cuda_groups *groups = &job->level.grouping;
    return rdl_scale_is_computed(transform->scheme) && !rdl_scale_is_nested(transform->scheme) &&
           !job->level.searches && !job->level.offsets && job->width == job->count &&
           groups->band == 1 && groups->width == job->count &&
           groups->length % RDL_CUDA_UNIT == 0 && groups->length <= LONGEST_FUSED;
}

static void look_for_refusals(rdl_cuda_queue *queue, const rdl_cuda_transform *transform,
                              rdl_cuda_job *job) {
    rdl_scheme_refusals(transform->scheme, &job->refuse_nan, &job->refuse_infinity);
    if (!job->refuse_nan && !job->refuse_infinity) return;
    job->refused = (unsigned long long *)transform->refused;
    rdl_cuda_fill(queue, job->refused, 0xFF, sizeof *job->refused);
    rdl_cuda_launch(queue, RDL_KERNEL_find, blocks_for(job->units), job);
}

void rdl_cuda_transform_run(rdl_cuda_queue *queue, const rdl_cuda_transform *transform) {
    transform_plan plan = {0};
    (void)plan_transform(transform, &(rdl_arena){queue->call.workspace, 0}, &plan);
    const rdl_round_options *options = &transform->options;
    rdl_cuda_job job = {.source = transform->source,
                        .target = transform->target,
                        .clipped = options->clipped,
                        .seed = options->seed,
                        .stream = options->stream,
                        .offset = options->offset,
                        .seed_source = queue->call.seed};
    const bool narrow = rdl_fits_narrow_lanes(transform->scheme, transform->storage || job.clipped);
    rdl_cuda_describe(transform->scheme, transform->dtype, narrow, transform->decoding, &job);
    place_level(transform, &plan, 0, &job.level);
    cut_into_units(transform, &job);
    int depth = 0;
    for (const rdl_scheme *scheme = transform->scheme; scheme;
         scheme = scheme->scale_format, depth++) {
        if (plan.codebooks[depth])
            rdl_cuda_send_codebook(queue, scheme->cast.element.codebook, narrow && depth == 0,
                                   plan.codebooks[depth]);
    }
    if (transform->encoding) look_for_refusals(queue, transform, &job);

    const unsigned action = transform->decoding ? 2U : transform->encoding;
    if (narrow && can_fuse(transform, &job)) {
        const rdl_cuda_groups *groups = &job.level.grouping;
        job.block_groups = rdl_max(1, rdl_min(RDL_CUDA_THREADS, FUSED_VALUES / groups->length));
        rdl_cuda_launch(queue, RDL_KERNEL_round_fused + action,
                        rdl_ceil_div(groups->groups, job.block_groups), &job);
    } else {
        if (rdl_scale_is_computed(transform->scheme)) fill_table(queue, transform, &plan, &job);
        const rdl_cuda_kernel first = !narrow                  ? RDL_KERNEL_round_wide
                                      : job.units_share_groups ? RDL_KERNEL_round_units
                                                               : RDL_KERNEL_round_values;
        rdl_cuda_launch(queue, first + action, blocks_for(job.units), &job);
    }
    if (transform->encoding && transform->storage)
        pack_scales(queue, transform->storage, &plan, &job);
}
