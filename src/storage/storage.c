#include "storage/storage.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/status.h"
#include "format/block_layouts.h"
#include "format/codebook.h"
#include "storage/blocks.h"
#include "storage/panels.h"
#include "tensor/grouping.h"

static const struct {
    const char *name;
    size_t buffer;
} parts[RDL_PARTS] = {
    [RDL_PART_CODES] = {"codes", offsetof(rdl_quantized, codes)},
    [RDL_PART_SCALES] = {"scales", offsetof(rdl_quantized, scales)},
    [RDL_PART_ZERO_POINTS] = {"zero_points", offsetof(rdl_quantized, zero_points)},
    [RDL_PART_OUTER_SCALES] = {"outer_scales", offsetof(rdl_quantized, outer_scales)},
    [RDL_PART_OFFSETS] = {"offsets", offsetof(rdl_quantized, offsets)},
    [RDL_PART_OUTER_OFFSETS] = {"outer_offsets", offsetof(rdl_quantized, outer_offsets)},
};

const char *rdl_part_name(rdl_part part) { return parts[part].name; }

rdl_buffer *rdl_quantized_buffer(rdl_quantized *quantized, rdl_part part) {
    if (!quantized || (unsigned)part >= RDL_PARTS ||
        parts[part].buffer + sizeof(rdl_buffer) > quantized->struct_size)
        return NULL;
    return (rdl_buffer *)(void *)((char *)quantized + parts[part].buffer);
}

static rdl_status refuse_gguf(const rdl_scheme *scheme) {
    char names[RDL_MESSAGE_SIZE / 2] = "";
    for (const rdl_block_layout *layout = rdl_block_layouts; layout->name; layout++) {
        const size_t used = strlen(names);
        snprintf(names + used, sizeof names - used, "%s, ", layout->name);
    }
    return RDL_INVALID("the gguf layout cannot hold %.200s; it takes %sand schemes that differ "
                       "from those only in how they choose scales and round",
                       scheme->text, names);
}

static rdl_status lay_out_gguf(rdl_storage *storage, int64_t count) {
    const rdl_block_layout *layout = storage->scheme->blocks;
    if (!layout) return refuse_gguf(storage->scheme);
    if (rdl_shape_width(storage->shape) % layout->values != 0) {
        return RDL_INVALID("the gguf layout cannot hold shape %s; rows must be whole blocks of %d",
                           rdl_shape_print(storage->shape).text, layout->values);
    }
    rdl_blocks_lay_out(storage->scheme, count, storage->planes);
    return RDL_OK;
}

static rdl_status lay_out_prepared(rdl_storage *storage) {
    const char *fault = rdl_panels_fault(storage->scheme, storage->shape);
    if (fault) {
        return RDL_INVALID("the prepared layout cannot hold %.200s of shape %s; it takes %s",
                           storage->scheme->text, rdl_shape_print(storage->shape).text, fault);
    }
    rdl_panels_lay_out(storage->scheme, storage->shape, storage->planes);
    return RDL_OK;
}

static rdl_plane plane_of(const rdl_scheme *scheme, int64_t count) {
    return rdl_plane_packed(scheme->cast.element.bits, count, count);
}

/* The planes of what `format` stores for each group. */
static rdl_status lay_out_levels(const rdl_scheme *format, const rdl_grouping *groups,
                                 rdl_plane *inner, rdl_plane *outer) {
    *inner = plane_of(format, groups->groups);
    if (!rdl_scale_is_computed(format)) return RDL_OK;
    rdl_grouping grouping;
    const rdl_status status =
        rdl_grouping_make(format, rdl_grouping_scale_shape(groups), groups->groups, &grouping);
    if (status == RDL_OK) *outer = plane_of(format->scale_format, grouping.groups);
    return status;
}

static rdl_status lay_out_native(rdl_storage *storage, int64_t count) {
    const rdl_scheme *scheme = storage->scheme;
    rdl_plane *planes = storage->planes;
    planes[RDL_PART_CODES] =
        rdl_plane_packed(scheme->cast.element.bits, count, rdl_shape_width(storage->shape));
    if (!rdl_scale_is_computed(scheme)) return RDL_OK;

    rdl_grouping groups;
    rdl_status status = rdl_grouping_make(scheme, storage->shape, count, &groups);
    if (status != RDL_OK) return status;
    if (rdl_scheme_stores_zero_points(scheme)) {
        planes[RDL_PART_ZERO_POINTS] = plane_of(scheme, groups.groups);
    }
    status = lay_out_levels(scheme->scale_format, &groups, &planes[RDL_PART_SCALES],
                            &planes[RDL_PART_OUTER_SCALES]);
    if (status != RDL_OK || !scheme->offset_format) return status;
    return lay_out_levels(scheme->offset_format, &groups, &planes[RDL_PART_OFFSETS],
                          &planes[RDL_PART_OUTER_OFFSETS]);
}

static rdl_status lay_out_bitsandbytes(rdl_storage *storage, int64_t count) {
    const rdl_element *element = &storage->scheme->cast.element;
    if (element->bits != 4) {
        return RDL_INVALID("the bitsandbytes layout holds 4-bit codes, not the %d bits of %s",
                           element->bits, storage->scheme->text);
    }
    const rdl_status status = lay_out_native(storage, count);
    const uint32_t zero = element->codebook ? element->codebook->zero_code : 0;
    storage->planes[RDL_PART_CODES] = rdl_plane_high_first(count, (uint8_t)zero);
    return status;
}

/* Reads the caller's struct into `ours`, and works out the planes but not their addresses. */
static rdl_status lay_out(const char *name, const rdl_quantized *theirs, rdl_quantized *ours,
                          rdl_storage *storage) {
    if (!theirs) return RDL_INVALID("%s must not be NULL", name);
    rdl_status status = rdl_read_struct("rdl_quantized", theirs, ours, sizeof *ours);
    if (status != RDL_OK) return status;
    ours->struct_size = sizeof *ours;
    if (!ours->scheme) return RDL_INVALID("the scheme of %s must not be NULL", name);
    if (ours->scheme->cast.overflow == RDL_OVERFLOW_UNBOUNDED) {
        return RDL_INVALID("%s cannot be stored: with clamp=false its values outgrow its codes",
                           ours->scheme->text);
    }
    *storage = (rdl_storage){.scheme = ours->scheme, .shape = {ours->rank, ours->shape}};
    int64_t count;
    status = rdl_shape_count(name, storage->shape, &count);
    if (status != RDL_OK) return status;
    if (ours->layout == RDL_LAYOUT_NATIVE) return lay_out_native(storage, count);
    if (ours->layout == RDL_LAYOUT_GGUF) return lay_out_gguf(storage, count);
    if (ours->layout == RDL_LAYOUT_BITSANDBYTES) return lay_out_bitsandbytes(storage, count);
    if (ours->layout == RDL_LAYOUT_PREPARED) return lay_out_prepared(storage);
    return RDL_INVALID("%s has layout %d, which is not an rdl_layout", name, (int)ours->layout);
}

rdl_status rdl_quantized_sizes(rdl_quantized *quantized) {
    rdl_quantized ours;
    rdl_storage storage;
    const rdl_status status = lay_out("quantized", quantized, &ours, &storage);
    if (status != RDL_OK) return status;
    for (int part = 0; part < RDL_PARTS; part++) {
        rdl_quantized_buffer(&ours, (rdl_part)part)->size =
            (size_t)rdl_plane_size(&storage.planes[part]);
    }
    return rdl_write_struct("rdl_quantized", quantized, &ours, sizeof ours);
}

rdl_status rdl_storage_open(const char *name, const rdl_quantized *quantized,
                            rdl_storage *storage) {
    rdl_quantized ours;
    rdl_status status = lay_out(name, quantized, &ours, storage);
    for (int part = 0; status == RDL_OK && part < RDL_PARTS; part++) {
        const rdl_buffer *buffer = rdl_quantized_buffer(&ours, (rdl_part)part);
        const char *part_name = rdl_part_name((rdl_part)part);
        rdl_plane *plane = &storage->planes[part];
        const int64_t size = rdl_plane_size(plane);
        if (buffer->size != (size_t)size) {
            return RDL_INVALID("%s has %zu bytes; %s of shape %s needs %" PRId64, part_name,
                               buffer->size, ours.scheme->text,
                               rdl_shape_print(storage->shape).text, size);
        }
        if (size > 0 && !buffer->data) {
            return RDL_INVALID("%s has %" PRId64 " bytes, so its data must not be NULL", part_name,
                               size);
        }
        const rdl_extent extent = rdl_extent_of(buffer->data, buffer->size);
        status = rdl_storage_check_apart(storage, part_name, extent);
        storage->extents[part] = extent;
        plane->bytes = plane->borrowed ? ours.codes.data : buffer->data;
    }
    return status;
}

rdl_status rdl_storage_check_apart(const rdl_storage *storage, const char *name,
                                   rdl_extent extent) {
    for (int part = 0; part < RDL_PARTS; part++) {
        if (rdl_extents_overlap(storage->extents[part], extent)) {
            return RDL_INVALID("%s overlaps the %s buffer; they must not share memory", name,
                               rdl_part_name((rdl_part)part));
        }
    }
    return RDL_OK;
}

rdl_status rdl_scale_shape(const rdl_scheme *scheme, int rank, const int64_t *shape,
                           int *scale_rank, int64_t *scale_shape) {
    if (!scheme || !scale_rank || !scale_shape) {
        return RDL_INVALID("scheme, scale_rank and scale_shape must not be NULL");
    }
    if (scheme->scale == RDL_SCALE_NONE) return RDL_INVALID("%s has no scales", scheme->text);
    const rdl_shape given = {rank, shape};
    int64_t count;
    rdl_grouping grouping;
    rdl_status status = rdl_shape_count("the tensor", given, &count);
    if (status == RDL_OK) status = rdl_grouping_make(scheme, given, count, &grouping);
    if (status != RDL_OK) return status;
    *scale_rank = grouping.scale_rank;
    memcpy(scale_shape, grouping.scale_sizes, (size_t)grouping.scale_rank * sizeof(int64_t));
    return RDL_OK;
}
