/* Moving the parts of a packed tensor to and from plain arrays. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "quantize/fill_scales.h"

/* One part, and the setup whose plane it is. */
typedef struct part_job {
    rdl_team team;
    rdl_storage storage;
    rdl_setup setup;
    rdl_part part;
    const char *name;
    const rdl_plane *plane; /* NULL for a fixed scale or zero point. */
    rdl_shape shape;
    int64_t count, item_size;
} part_job;

static bool has_part(const rdl_scheme *scheme, rdl_part part) {
    switch (part) {
    case RDL_PART_CODES: return true;
    case RDL_PART_SCALES: return scheme->scale != RDL_SCALE_NONE;
    case RDL_PART_ZERO_POINTS:
        return rdl_scheme_stores_zero_points(scheme) ||
               (scheme->scale == RDL_SCALE_FIXED &&
                scheme->cast.element.kind == RDL_ELEMENT_INTEGER);
    case RDL_PART_OUTER_SCALES: return rdl_scale_is_nested(scheme);
    case RDL_PART_OFFSETS: return scheme->offset_format != NULL;
    case RDL_PART_OUTER_OFFSETS: return rdl_offset_is_nested(scheme);
    }
    return false;
}

static bool is_floats(rdl_part part) {
    return part != RDL_PART_CODES && part != RDL_PART_ZERO_POINTS;
}

static rdl_status set_up_part(part_job *job, rdl_part part) {
    const rdl_storage *storage = &job->storage;
    const int64_t count = storage->planes[RDL_PART_CODES].count;
    rdl_setup *setup = &job->setup;
    rdl_status status = rdl_setup_make(&job->team, storage->scheme, RDL_FLOAT32, storage->shape,
                                       count, storage, setup);
    if (status == RDL_OK && (part == RDL_PART_OUTER_SCALES || part == RDL_PART_OUTER_OFFSETS)) {
        const rdl_setup inner = *setup;
        status = rdl_setup_outer(&inner, part, setup);
    }
    if (status != RDL_OK) return status;
    setup->values = &job->team.kernels.narrow->values; /* For tables of float32 scales. */
    job->part = part;
    job->name = rdl_part_name(part);
    job->plane = storage->planes[part].bits > 0 ? &storage->planes[part] : NULL;
    job->shape =
        part == RDL_PART_CODES ? storage->shape : rdl_grouping_scale_shape(&setup->grouping);
    job->count = part == RDL_PART_CODES ? count : setup->grouping.groups;
    job->item_size = is_floats(part) ? 4 : rdl_code_size(storage->scheme->cast.element.bits);
    return RDL_OK;
}

static rdl_status open_part(const rdl_context *context, const rdl_quantized *quantized,
                            rdl_part part, const void *array, size_t size, part_job *job) {
    if ((unsigned)part >= RDL_PARTS) return RDL_INVALID("part %d is not an rdl_part", (int)part);
    rdl_status status = rdl_storage_open("quantized", quantized, &job->storage);
    if (status != RDL_OK) return status;
    if (!has_part(job->storage.scheme, part)) {
        return RDL_INVALID("%s has no %s", job->storage.scheme->text, rdl_part_name(part));
    }
    status = rdl_team_make(context, 0, 0, &job->team); /* One worker, and nothing to free. */
    if (status == RDL_OK) status = set_up_part(job, part);
    if (status != RDL_OK) return status;
    if (size != (size_t)(job->count * job->item_size)) {
        return RDL_INVALID("the array has %zu bytes; %s of shape %s take %" PRId64, size, job->name,
                           rdl_shape_print(job->shape).text, job->count * job->item_size);
    }
    if (size > 0 && !array) return RDL_INVALID("the array has bytes, so it must not be NULL");
    return rdl_storage_check_apart(&job->storage, "the array", rdl_extent_of(array, size));
}

static rdl_status refuse(const part_job *job, int64_t index, double value) {
    return RDL_FAIL(RDL_UNREPRESENTABLE, "%s at index %s is %.10g, which %s cannot store exactly",
                    job->name, rdl_shape_print_index(job->shape, index).text, value,
                    job->storage.scheme->text);
}

/* The bit that a signed code extends, or 0. */
static uint32_t sign_bit(const part_job *job) {
    const rdl_element *element = &job->storage.scheme->cast.element;
    const bool is_signed = element->kind == RDL_ELEMENT_INTEGER && element->is_signed;
    return (uint32_t)is_signed << (element->bits - 1);
}

/* For every item of `size` bytes, ((item & keep) ^ sign) - sign. */
static inline void adjust_sized(char *out, const char *in, int64_t count, size_t size,
                                uint32_t keep, uint32_t sign) {
    for (size_t i = 0; i < (size_t)count; i++) {
        uint32_t item = 0;
        memcpy(&item, in + i * size, size);
        item = ((item & keep) ^ sign) - sign;
        memcpy(out + i * size, &item, size);
    }
}

static void adjust(const part_job *job, void *out, const void *in, int64_t count, uint32_t sign) {
    const uint32_t keep = UINT32_MAX >> (32 - job->storage.scheme->cast.element.bits);
    if (job->item_size == 1) adjust_sized(out, in, count, 1, keep, sign);
    if (job->item_size == 2) adjust_sized(out, in, count, 2, keep, sign);
    if (job->item_size == 4) adjust_sized(out, in, count, 4, keep, sign);
}

static void unpack_integers(const part_job *job, char *array) {
    if (!job->plane) {
        memcpy(array, &job->storage.scheme->fixed_zero_point, (size_t)job->item_size);
        return;
    }
    rdl_code_buffer buffer;
    for (int64_t first = 0; first < job->count; first += RDL_SPAN) {
        const int64_t count = rdl_min(RDL_SPAN, job->count - first);
        rdl_plane_read(job->setup.wide, job->plane, first, count, &buffer);
        adjust(job, array + first * job->item_size, buffer.codes, count, sign_bit(job));
    }
}

/* Checks that `given` comes back as `stored`. */
static rdl_status check_integers(const part_job *job, int64_t first, int64_t count,
                                 const char *given, const void *stored) {
    const size_t size = (size_t)job->item_size;
    if (memcmp(given, stored, (size_t)count * size) == 0) return RDL_OK;
    size_t i = 0;
    while (memcmp(given + i * size, (const char *)stored + i * size, size) == 0)
        i++;
    int64_t item = 0;
    memcpy(&item, given + i * size, size);
    const int64_t sign = sign_bit(job) ? INT64_C(1) << (8 * size - 1) : 0;
    return refuse(job, first + (int64_t)i, (double)((item ^ sign) - sign));
}

static rdl_status pack_integers(const part_job *job, const char *array, bool write) {
    if (!job->plane)
        return check_integers(job, 0, 1, array, &job->storage.scheme->fixed_zero_point);
    rdl_status status = RDL_OK;
    rdl_code_buffer buffer;
    for (int64_t first = 0; status == RDL_OK && first < job->count; first += RDL_SPAN) {
        const int64_t count = rdl_min(RDL_SPAN, job->count - first);
        const char *given = array + first * job->item_size;
        adjust(job, buffer.codes, given, count, write ? 0 : sign_bit(job));
        if (write) {
            rdl_plane_write(job->setup.wide, job->plane, first, count, &buffer);
        } else {
            status = check_integers(job, first, count, given, buffer.codes);
        }
    }
    return status;
}

static rdl_status unpack_floats(const part_job *job, void *array, size_t size) {
    rdl_scale_table table;
    const rdl_status status = rdl_scale_table_decode(&job->setup, &table);
    if (status == RDL_OK && size > 0)
        memcpy(array, job->part == RDL_PART_OFFSETS ? table.scaling.offset : table.scaling.scale,
               size);
    free(table.memory);
    return status;
}

static rdl_status check_floats(const part_job *job, int64_t first, int64_t count, const char *given,
                               const float *stored) {
    for (int64_t i = 0; i < count; i++) {
        float scale;
        memcpy(&scale, given + 4 * i, sizeof scale);
        const bool same = isnan(scale) ? isnan(stored[i]) : scale == stored[i];
        if (!same) return refuse(job, first + i, scale);
    }
    return RDL_OK;
}

static rdl_status pack_floats(const part_job *job, const rdl_outer_levels *outer, const char *array,
                              bool write) {
    const rdl_setup *setup = &job->setup;
    if (!job->plane) return check_floats(job, 0, 1, array, &setup->scheme->fixed_scale);
    const bool offsets = job->part == RDL_PART_OFFSETS;
    float scales[RDL_BATCH + RDL_PADDING] = {0};
    rdl_code_buffer codes = {0};
    rdl_outer_buffer spread;
    rdl_status status = RDL_OK;
    for (int64_t first = 0; status == RDL_OK && first < job->count; first += RDL_BATCH) {
        const int64_t count = rdl_min(RDL_BATCH, job->count - first);
        const rdl_scale_table table = {.scaling = {.scale = scales, .offset = scales},
                                       .first = first};
        rdl_scale_batch batch = rdl_scale_batch_of(setup, &table, first, count, outer, &spread);
        batch.codes = batch.offset_codes = codes.codes;
        memcpy(scales, array + 4 * first, (size_t)count * 4);
        (offsets ? setup->wide->encode_offsets : setup->wide->encode_scales)(&batch);
        if (write) {
            rdl_plane_write(setup->wide, job->plane, first, count, &codes);
        } else {
            (offsets ? setup->wide->decode_offsets : setup->wide->decode_scales)(&batch);
            status = check_floats(job, first, count, array + 4 * first, scales);
        }
    }
    return status;
}

static rdl_status pack_part(const part_job *job, rdl_part part, const void *array) {
    rdl_outer_levels outer;
    rdl_status status = rdl_outer_levels_open(&job->setup, &outer);
    for (int write = 0; status == RDL_OK && write < 2; write++) {
        status = is_floats(part) ? pack_floats(job, &outer, array, write)
                                 : pack_integers(job, array, write);
    }
    rdl_outer_levels_close(&outer);
    return status;
}

rdl_status rdl_unpack(rdl_context *context, const rdl_quantized *quantized, rdl_part part,
                      void *array, size_t size) {
    part_job job;
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_status status = open_part(context, quantized, part, array, size, &job);
    if (status == RDL_OK && is_floats(part)) status = unpack_floats(&job, array, size);
    if (status == RDL_OK && !is_floats(part)) unpack_integers(&job, array);
    rdl_float_env_leave(&saved);
    return status;
}

rdl_status rdl_pack(rdl_context *context, const rdl_quantized *quantized, rdl_part part,
                    const void *array, size_t size) {
    part_job job;
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    rdl_status status = open_part(context, quantized, part, array, size, &job);
    if (status == RDL_OK) status = pack_part(&job, part, array);
    rdl_float_env_leave(&saved);
    return status;
}
