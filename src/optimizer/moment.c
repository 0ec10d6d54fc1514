#include "optimizer/moment.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "core/status.h"
#include "quantize/fill_scales.h"

enum { SMALLEST_GROUP = RDL_SPAN / RDL_BATCH };
_Static_assert(RDL_SPAN == RDL_MAX_STATE_GROUP, "a span holds whole groups");

const char *rdl_moment_name(rdl_moment moment) {
    static const char *const names[RDL_MOMENTS] = {"momentum", "second_moment", "slow_momentum"};
    return names[moment];
}

/* NULL if the groups will do. */
static const char *fault_of_groups(const rdl_scheme *scheme) {
    if (!rdl_scale_is_computed(scheme)) return NULL;
    if (rdl_scale_is_nested(scheme)) return "it must have one level of scales at most";
    if (rdl_rule_has(scheme->scale, RDL_RULE_SEARCH)) return "its scale must not be mse";
    if (scheme->offset_format) return "it must not have offsets, which cannot hold an exact zero";
    const rdl_group group = scheme->group;
    if ((group.kind != RDL_GROUP_FLAT && group.kind != RDL_GROUP_RUN) ||
        group.length < SMALLEST_GROUP || RDL_SPAN % group.length != 0) {
        return "its group must be a power of two from 8 to 2048, as in group=flat256";
    }
    const int64_t groups = RDL_SPAN / group.length;
    const bool zero_points = rdl_scheme_stores_zero_points(scheme);
    if (groups * scheme->scale_format->cast.element.bits % 8 != 0 ||
        (zero_points && groups * scheme->cast.element.bits % 8 != 0)) {
        return "the scales and zero points of 2048 values must fill whole bytes";
    }
    return NULL;
}

static const char *fault_of_values(rdl_moment moment, const rdl_scheme *scheme) {
    const rdl_element *element = &scheme->cast.element;
    const bool negatives =
        rdl_scheme_stores_zero_points(scheme) || element->min < (double)scheme->fixed_zero_point;
    if (element->max <= (double)scheme->fixed_zero_point) return "it must hold positive values";
    if (moment != RDL_SECOND_MOMENT) {
        return negatives && element->has_zero ? NULL : "it must hold zero and negative values";
    }
    if (scheme->scale == RDL_SCALE_SIGNED_MAX) return "its scale must not be signed_max";
    return !negatives || element->has_zero ? NULL : "it must hold zero, or no negative values";
}

rdl_status rdl_moment_check_scheme(rdl_moment moment, const rdl_scheme *scheme) {
    const char *fault = fault_of_groups(scheme);
    if (!fault) fault = fault_of_values(moment, scheme);
    if (!fault) return RDL_OK;
    return RDL_INVALID("%.200s cannot hold a %s: %s", scheme->text, rdl_moment_name(moment), fault);
}

static bool is_float32(const rdl_scheme *scheme) {
    return scheme->scale == RDL_SCALE_NONE && scheme->cast.element.type == RDL_TYPE_FLOAT32;
}

rdl_status rdl_moment_open(const rdl_team *team, rdl_moment moment, const rdl_quantized *quantized,
                           int64_t count, rdl_stored_moment *stored) {
    const char *name = rdl_moment_name(moment);
    rdl_storage *storage = &stored->storage;
    const rdl_status status = rdl_storage_open(name, quantized, storage);
    if (status != RDL_OK) return status;
    if (storage->shape.rank != 1 || storage->shape.sizes[0] != count) {
        return RDL_INVALID("%s has shape %s; it must be [%" PRId64 "], the weight's values", name,
                           rdl_shape_print(storage->shape).text, count);
    }
    if (storage->planes[RDL_PART_CODES].kind != RDL_PLANE_PACKED) {
        return RDL_INVALID("%s must have the native layout", name);
    }
    stored->scheme = *storage->scheme;
    stored->scheme.cast.overflow = RDL_OVERFLOW_SATURATE;
    stored->in_place = is_float32(&stored->scheme);
    stored->keep_positive = moment == RDL_SECOND_MOMENT && stored->scheme.cast.element.min <= 0;
    return rdl_setup_make(team, &stored->scheme, RDL_FLOAT32, storage->shape, count, storage,
                          &stored->setup);
}

static bool scale_fuses(const rdl_scheme *scheme) {
    const double max = scheme->cast.element.max;
    if (scheme->scale == RDL_SCALE_ABSMAX) return !scheme->reciprocal && max >= 1;
    int exponent;
    return scheme->scale == RDL_SCALE_POW2_CEIL && max >= 4 && scheme->scale_min >= FLT_MIN &&
           scheme->scale_min <= 1 && frexpf(scheme->scale_min, &exponent) == 0.5f;
}

static bool fuses(const rdl_scheme *scheme) {
    const rdl_cast *cast = &scheme->cast;
    return scale_fuses(scheme) && is_float32(scheme->scale_format) && cast->element.bits == 8 &&
           (cast->rounding == RDL_ROUND_NEAREST || cast->random_bits == 16);
}

bool rdl_moments_fuse(const rdl_stored_moment moments[RDL_MOMENTS], const bool kept[RDL_MOMENTS]) {
    const rdl_scheme *first = NULL;
    for (int i = 0; i < RDL_MOMENTS; i++) {
        if (!kept[i]) continue;
        const rdl_scheme *scheme = &moments[i].scheme;
        if (!first) first = scheme;
        if (!fuses(scheme) || scheme->group.length != first->group.length ||
            scheme->cast.rounding != first->cast.rounding)
            return false;
    }
    return first != NULL;
}

rdl_fused_moment rdl_moment_fused_at(const rdl_stored_moment *stored, int64_t begin) {
    const int shift = __builtin_ctzll((uint64_t)stored->scheme.group.length);
    return (rdl_fused_moment){&stored->scheme, rdl_plane_direct(stored->setup.codes, begin),
                              rdl_plane_direct(stored->setup.scales, begin >> shift)};
}

/* The scaling of a span: computed from `values` and stored, or if that is NULL, read. */
static rdl_scaling scale_span(const rdl_setup *setup, int64_t begin, int64_t count,
                              const void *values, rdl_moment_workspace *workspace) {
    const rdl_scheme *scheme = setup->scheme;
    rdl_scale_table table = {0};
    if (scheme->scale == RDL_SCALE_NONE) return table.scaling;
    if (scheme->scale == RDL_SCALE_FIXED) {
        rdl_scale_table_fix(setup, workspace->arrays[0], &table);
        return rdl_scaling_for(setup, &table, begin, begin + count, &workspace->spread);
    }
    const int64_t length = scheme->group.length;
    const int shift = __builtin_ctzll((uint64_t)length);
    table.first = begin >> shift;
    table.scaling.divisor = values ? workspace->arrays[0] : NULL;
    table.scaling.scale = values ? NULL : workspace->arrays[1];
    table.scaling.zero_point = rdl_scheme_stores_zero_points(scheme) ? workspace->arrays[2] : NULL;
    rdl_scale_batch batch =
        rdl_scale_batch_of(setup, &table, table.first, (count + length - 1) >> shift, NULL, NULL);
    if (values) {
        batch.extremes = (rdl_extremes){workspace->arrays[0], workspace->arrays[1]};
        setup->values->measure(scheme->scale, values, RDL_FLOAT32,
                               (rdl_runs){count, length, count, length, count}, false,
                               batch.extremes);
        table.scaling.ordinary = rdl_scales_compute(setup, batch, table.first);
    } else {
        table.scaling.ordinary = rdl_scales_decode(setup, batch, table.first);
    }
    return rdl_scaling_for(setup, &table, begin, begin + count, &workspace->spread);
}

void *rdl_moment_read(const rdl_stored_moment *stored, int64_t begin, int64_t count, float *buffer,
                      rdl_moment_workspace *workspace) {
    const rdl_setup *setup = &stored->setup;
    void *direct = rdl_plane_direct(setup->codes, begin);
    if (stored->in_place) return direct;
    if (!direct) rdl_plane_read(setup->wide, setup->codes, begin, count, &workspace->codes);
    setup->values->decode(&(rdl_span){.scheme = setup->scheme,
                                      .source = direct ? direct : workspace->codes.codes,
                                      .target = buffer,
                                      .count = count,
                                      .scaling = scale_span(setup, begin, count, NULL, workspace),
                                      .lookahead = RDL_SPAN * setup->codes->bits / 8});
    return buffer;
}

void rdl_moment_write(const rdl_stored_moment *stored, int64_t begin, int64_t count,
                      const void *values, const uint32_t *random, const void *next,
                      rdl_moment_workspace *workspace) {
    const rdl_setup *setup = &stored->setup;
    if (stored->in_place) return;
    void *direct = rdl_plane_direct(setup->codes, begin);
    setup->values->encode(&(rdl_span){.scheme = setup->scheme,
                                      .source = values,
                                      .target = direct ? direct : workspace->codes.codes,
                                      .count = count,
                                      .scaling = scale_span(setup, begin, count, values, workspace),
                                      .random = random,
                                      .keep_positive = stored->keep_positive,
                                      .lookahead = (int64_t)((uintptr_t)next - (uintptr_t)values)});
    if (!direct) rdl_plane_write(setup->wide, setup->codes, begin, count, &workspace->codes);
}
