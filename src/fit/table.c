#include "fit/table.h"

#include <float.h>
#include <math.h>
#include <roundel/quantized.h>
#include <stdlib.h>
#include <string.h>

#include "tensor/team.h"

static rdl_status allocate_floats(int64_t count, float **out) {
    void *memory = NULL;
    const rdl_status status = rdl_allocate(count, sizeof(float), &memory);
    *out = memory;
    return status;
}

static rdl_status read_outer(rdl_context *context, const rdl_quantized *from, rdl_part part,
                             const rdl_scheme *format, const rdl_grouping *inner,
                             rdl_fit_outer *outer) {
    if (!format || format->scale == RDL_SCALE_NONE) return RDL_OK;
    rdl_status status =
        rdl_grouping_make(format, rdl_grouping_scale_shape(inner), inner->groups, &outer->grouping);
    if (status == RDL_OK) status = allocate_floats(outer->grouping.groups, &outer->values);
    if (status != RDL_OK) return status;
    const size_t size = (size_t)outer->grouping.groups * sizeof(float);
    return rdl_unpack(context, from, part, outer->values, size);
}

/* Between integers of 1, 2 or 4 bytes and floats. */
static rdl_status move_zero_points(rdl_context *context, const rdl_fit_table *table,
                                   const rdl_quantized *quantized, bool write) {
    const rdl_element *element = &table->scheme->cast.element;
    const size_t groups = (size_t)table->grouping.groups,
                 size = (size_t)rdl_code_size(element->bits);
    void *memory = NULL;
    rdl_status status = rdl_allocate(table->grouping.groups, (int64_t)size, &memory);
    if (status != RDL_OK) return status;
    char *codes = memory;
    if (!write) status = rdl_unpack(context, quantized, RDL_PART_ZERO_POINTS, codes, groups * size);
    const int64_t sign = element->is_signed ? INT64_C(1) << (8 * size - 1) : 0;
    for (size_t i = 0; status == RDL_OK && i < groups; i++) {
        int64_t code = write ? (int64_t)table->zero_points[i] : 0;
        if (write) {
            memcpy(codes + i * size, &code, size);
        } else {
            memcpy(&code, codes + i * size, size);
            table->zero_points[i] = (float)((code ^ sign) - sign);
        }
    }
    if (write) status = rdl_pack(context, quantized, RDL_PART_ZERO_POINTS, codes, groups * size);
    free(memory);
    return status;
}

rdl_status rdl_fit_table_read(rdl_context *context, const rdl_kernels *kernels,
                              const rdl_quantized *from, int64_t count, rdl_fit_table *table) {
    const rdl_scheme *scheme = from->scheme;
    *table = (rdl_fit_table){.scheme = scheme, .wide = &kernels->wide->values};
    const rdl_grouping *grouping = &table->grouping;
    rdl_status status =
        rdl_grouping_make(scheme, (rdl_shape){from->rank, from->shape}, count, &table->grouping);
    if (status == RDL_OK) status = allocate_floats(3 * grouping->groups, &table->scales);
    if (status != RDL_OK) return status;
    const size_t size = (size_t)grouping->groups * sizeof(float);
    memset(table->scales, 0, 3 * size);
    table->zero_points = table->scales + grouping->groups;
    table->offsets = table->zero_points + grouping->groups;
    table->scales[0] = 1;
    if (scheme->scale != RDL_SCALE_NONE)
        status = rdl_unpack(context, from, RDL_PART_SCALES, table->scales, size);
    if (status == RDL_OK && rdl_scheme_has_zero_point(scheme))
        status = move_zero_points(context, table, from, false);
    if (status == RDL_OK && scheme->offset_format)
        status = rdl_unpack(context, from, RDL_PART_OFFSETS, table->offsets, size);
    if (status == RDL_OK) {
        status = read_outer(context, from, RDL_PART_OUTER_SCALES, scheme->scale_format, grouping,
                            &table->outer_scales);
    }
    if (status != RDL_OK) return status;
    return read_outer(context, from, RDL_PART_OUTER_OFFSETS, scheme->offset_format, grouping,
                      &table->outer_offsets);
}

rdl_status rdl_fit_table_write(rdl_context *context, const rdl_fit_table *table,
                               const rdl_quantized *to) {
    const size_t size = (size_t)table->grouping.groups * sizeof(float);
    rdl_status status = rdl_pack(context, to, RDL_PART_SCALES, table->scales, size);
    if (status == RDL_OK && rdl_scheme_stores_zero_points(table->scheme))
        status = move_zero_points(context, table, to, true);
    if (status == RDL_OK && table->scheme->offset_format)
        status = rdl_pack(context, to, RDL_PART_OFFSETS, table->offsets, size);
    return status;
}

void rdl_fit_table_free(rdl_fit_table *table) {
    free(table->scales);
    free(table->outer_scales.values);
    free(table->outer_offsets.values);
}

void rdl_fit_get(const rdl_fit_table *table, const rdl_fit_groups *groups, rdl_fit_scales *out) {
    for (int i = 0; i < RDL_FIT_ROWS; i++) {
        out->scale[i] = table->scales[groups->index[i]];
        out->zero_point[i] = table->zero_points[groups->index[i]];
        out->offset[i] = table->offsets[groups->index[i]];
    }
}

void rdl_fit_put(const rdl_fit_table *table, const rdl_fit_groups *groups, int64_t lanes,
                 const rdl_fit_scales *scales) {
    for (int64_t i = 0; i < lanes; i++) {
        table->scales[groups->index[i]] = scales->scale[i];
        table->zero_points[groups->index[i]] = scales->zero_point[i];
        table->offsets[groups->index[i]] = scales->offset[i];
    }
}

static float outer_of(const rdl_fit_outer *outer, int64_t group) {
    if (!outer->values) return 1;
    return outer->values[rdl_cursor_at(&outer->grouping, group, group + 1).group];
}

void rdl_fit_find_outer(const rdl_fit_table *table, rdl_fit_groups *groups) {
    for (int i = 0; i < RDL_FIT_ROWS; i++) {
        groups->outer_scale[i] = outer_of(&table->outer_scales, groups->index[i]);
        groups->outer_offset[i] = outer_of(&table->outer_offsets, groups->index[i]);
    }
}

/* A NaN becomes `low`. */
static float held(float x, float low, float high) {
    x = x > low ? x : low;
    return x < high ? x : high;
}

/* Rounds `x` to the element of `format`, in units of `outer`, with a magnitude of at least `least`.
 */
static void round_to_format(const rdl_fit_table *table, const rdl_scheme *format,
                            const float *outer, float least, bool powers, float *x) {
    const rdl_element *element = &format->cast.element;
    const float high = (float)(powers ? element->top_binade : element->max);
    const float low = (float)element->min > -high ? (float)element->min : -high;
    for (int i = 0; i < RDL_FIT_ROWS; i++) {
        const float units = x[i] / outer[i];
        x[i] = held(copysignf(held(fabsf(units), least, FLT_MAX), units), low, high);
    }
    for (int i = 0; powers && i < RDL_FIT_ROWS; i++) {
        uint32_t bits;
        memcpy(&bits, &x[i], sizeof bits);
        bits = (bits + 0x400000) & 0xFF800000;
        memcpy(&x[i], &bits, sizeof bits);
    }
    if (element->type != RDL_TYPE_FLOAT32) {
        const rdl_scheme bare = {.cast = format->cast};
        table->wide->round(&(rdl_span){.scheme = &bare,
                                       .dtype = RDL_FLOAT32,
                                       .source = x,
                                       .target = x,
                                       .count = RDL_FIT_ROWS});
    }
    for (int i = 0; i < RDL_FIT_ROWS; i++)
        x[i] = held(x[i] * outer[i], -FLT_MAX, FLT_MAX);
}

void rdl_fit_grant(const rdl_fit_table *table, const rdl_fit_groups *groups,
                   const rdl_fit_wish *wish, rdl_fit_scales *out) {
    const rdl_scheme *scheme = table->scheme;
    const rdl_element *element = &scheme->cast.element;
    const float smallest = (float)scheme->scale_format->cast.element.min_positive;
    const float least = held(smallest, held(scheme->scale_min, FLT_MIN, FLT_MAX), FLT_MAX);
    memset(out, 0, sizeof *out);
    memcpy(out->scale, wish->scale, sizeof out->scale);
    round_to_format(table, scheme->scale_format, groups->outer_scale, least,
                    rdl_rule_has(scheme->scale, RDL_RULE_POWER_OF_TWO), out->scale);
    for (int i = 0; rdl_scheme_stores_zero_points(scheme) && i < RDL_FIT_ROWS; i++) {
        const float level = wish->level[i] - wish->value[i] / out->scale[i];
        out->zero_point[i] = rintf(held(level, (float)element->min, (float)element->max));
    }
    if (!scheme->offset_format) return;
    for (int i = 0; i < RDL_FIT_ROWS; i++)
        out->offset[i] = wish->level[i] * out->scale[i] - wish->value[i];
    round_to_format(table, scheme->offset_format, groups->outer_offset, 0, false, out->offset);
}
