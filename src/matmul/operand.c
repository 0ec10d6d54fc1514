#include "matmul/operand.h"

#include <math.h>
#include <string.h>

enum { LEAST_SHIFT = 4, SMALL_REACH = 31 };

/* Whether the groups are whole rows, or parts of rows that kernels can index with a shift. */
static bool describe_groups(const rdl_scheme *scheme, rdl_shape shape, rdl_operand_form *form) {
    const rdl_group group = scheme->group;
    const int64_t depth = form->depth;
    int64_t length = depth, sharing_rows = 1;
    if (group.kind == RDL_GROUP_TENSOR) sharing_rows = form->rows;
    if (group.kind == RDL_GROUP_AXIS || group.kind == RDL_GROUP_TILE) {
        if (shape.rank != 2 || (group.kind == RDL_GROUP_AXIS && group.axis % 2 != 0)) return false;
    }
    if (group.kind == RDL_GROUP_RUN || group.kind == RDL_GROUP_TILE) length = group.length;
    if (group.kind == RDL_GROUP_TILE) sharing_rows = group.rows;
    if (group.kind == RDL_GROUP_FLAT) {
        length = group.length;
        if (depth % length != 0 && length % depth != 0) return false;
        sharing_rows = rdl_max(1, length / depth);
    }
    form->sharing_rows = sharing_rows;
    form->length = rdl_min(length, depth);
    form->per_row = rdl_ceil_div(depth, form->length);
    form->shift = form->per_row == 1 ? RDL_ONE_SCALE : __builtin_ctzll((uint64_t)length);
    form->repeat = rdl_max(1, form->length >> form->shift);
    return form->shift >= LEAST_SHIFT;
}

static void describe_nibbles(const rdl_team *team, const rdl_scheme *scheme,
                             rdl_operand_form *form) {
    static const uint8_t codes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const rdl_element *element = &scheme->cast.element;
    rdl_row_format *format = &form->format;
    if (element->nan_code >= 0 || element->inf_code >= 0) return;
    const rdl_scheme unscaled = {.cast = scheme->cast};
    team->kernels.narrow->values.decode(
        &(rdl_span){.scheme = &unscaled, .source = codes, .target = format->values, .count = 16});
    format->form = RDL_FORM_NIBBLES;
    if (element->kind == RDL_ELEMENT_FLOAT && element->subnormals &&
        element->max <= SMALL_REACH * element->min_positive) {
        form->unit = (float)element->min_positive;
        form->reach = format->origin = (int)(element->max / element->min_positive);
    }
    for (int code = 0; form->reach > 0 && code < 16; code++) {
        format->values[code] /= form->unit;
        format->unsigned_codes[code] = (uint8_t)((int)format->values[code] + format->origin);
    }
}

/* Whether float16 has the fields of every finite code, and a float32 makes up for the bias. */
static bool reads_as_float16(const rdl_element *element) {
    return element->exp <= 5 && element->max_code >> element->man < 31 && element->subnormals &&
           element->has_negative_zero && element->min_normal >= 0x1p-100 && element->max <= 0x1p100;
}

void rdl_operand_describe(const rdl_team *team, const rdl_scheme *scheme, rdl_shape shape,
                          int64_t count, rdl_operand_form *form) {
    const rdl_element *element = &scheme->cast.element;
    rdl_row_format *format = &form->format;
    *form = (rdl_operand_form){.format = {.form = RDL_FORM_FLOATS, .element = element},
                               .depth = rdl_shape_width(shape),
                               .unit = 1};
    form->rows = count / form->depth;
    if (element->bits > 8 || scheme->offset_format || !rdl_fits_narrow_lanes(scheme, true) ||
        !describe_groups(scheme, shape, form))
        return;
    if (element->kind == RDL_ELEMENT_INTEGER) {
        format->form = RDL_FORM_BYTES;
        format->origin = format->flip = (uint8_t)(element->is_signed << (element->bits - 1));
        form->unit = (float)element->min_positive;
        form->zero_points = rdl_scheme_has_zero_point(scheme);
        form->reach =
            form->zero_points || !element->is_signed ? (1 << element->bits) - 1 : format->origin;
    } else if (element->bits == 8 && element->kind == RDL_ELEMENT_FLOAT &&
               reads_as_float16(element)) {
        format->form = RDL_FORM_FLOAT8;
    }
    if (element->bits == 4) describe_nibbles(team, scheme, form);
}

static int64_t row_size_of(const rdl_operand_form *form, int64_t depth) {
    if (form->format.form == RDL_FORM_FLOATS) return 4 * depth;
    return form->format.form == RDL_FORM_NIBBLES ? (depth + 1) / 2 : depth;
}

int rdl_widened_type(const rdl_scheme *format) {
    if (format->scale != RDL_SCALE_NONE) return -1;
    switch (format->cast.element.type) {
    case RDL_TYPE_FLOAT32: return RDL_FLOAT32;
    case RDL_TYPE_BFLOAT16: return RDL_BFLOAT16;
    case RDL_TYPE_FLOAT16: return RDL_FLOAT16;
    case RDL_TYPE_E8M0: return RDL_EXPONENT_BYTES;
    case RDL_TYPE_OTHER: break;
    }
    return -1;
}

static int scale_type_of(const rdl_setup *setup) {
    const bool direct = setup->scales && !setup->zero_points && rdl_plane_is_direct(setup->scales);
    return direct ? rdl_widened_type(setup->scheme->scale_format) : -1;
}

bool rdl_operand_is_high_first(const rdl_storage *storage) {
    return storage->planes[RDL_PART_CODES].kind == RDL_PLANE_HIGH_FIRST &&
           rdl_shape_width(storage->shape) % 2 == 0;
}

rdl_status rdl_operand_open(const rdl_team *team, rdl_operand *operand) {
    const rdl_status status = rdl_decoder_open(team, RDL_FLOAT32, &operand->decoder);
    if (status != RDL_OK) return status;
    const rdl_operand_form *form = operand->form;
    const rdl_plane *codes = operand->decoder.setup.codes;
    operand->row_size = row_size_of(form, form->depth);
    operand->scale_type = scale_type_of(&operand->decoder.setup);
    operand->rows_in_place = 0;
    if (form->format.form != RDL_FORM_FLOATS && (codes->bits == 4 || codes->bits == 8) &&
        (codes->kind == RDL_PLANE_PACKED || form->format.high_first)) {
        const int64_t read = row_size_of(form, rdl_round_up(form->depth, RDL_ROW_GRAIN));
        operand->rows_in_place =
            form->rows - rdl_ceil_div(read - operand->row_size, operand->row_size);
    }
    return RDL_OK;
}

rdl_operand_workspace rdl_operand_workspace_take(rdl_arena *arena, const rdl_operand_form *form,
                                                 int64_t rows) {
    rdl_operand_workspace workspace;
    workspace.codes = rdl_arena_take(
        arena, 1, rows * row_size_of(form, form->depth) + row_size_of(form, RDL_ROW_GRAIN));
    const int64_t entries = rows * form->per_row * form->repeat + 2 * (int64_t)RDL_PADDING;
    workspace.scales = rdl_arena_take(arena, entries, sizeof(float));
    workspace.zeros = form->zero_points ? rdl_arena_take(arena, entries, sizeof(float)) : NULL;
    return workspace;
}

static void copy_codes(const rdl_operand *operand, int64_t first, int64_t count, uint8_t *out) {
    const rdl_operand_form *form = operand->form;
    const rdl_setup *setup = &operand->decoder.setup;
    const int64_t begin = first * form->depth, values = count * form->depth;
    if (setup->codes->kind == RDL_PLANE_PACKED ? setup->codes->bits % 4 == 0
                                               : form->format.high_first) {
        memcpy(out, setup->codes->bytes + first * operand->row_size,
               (size_t)(count * operand->row_size));
        return;
    }
    rdl_plane copy = rdl_plane_packed(setup->codes->bits == 4 ? 4 : 8, values, form->depth);
    copy.bytes = out;
    rdl_code_buffer buffer;
    for (int64_t i = 0; i < values; i += RDL_SPAN) {
        rdl_plane_read(setup->wide, setup->codes, begin + i, rdl_min(RDL_SPAN, values - i),
                       &buffer);
        rdl_plane_write(setup->wide, &copy, i, rdl_min(RDL_SPAN, values - i), &buffer);
    }
}

/* Of `count` groups from `first`, to the workspace's arrays from `place`. */
static void read_scales(const rdl_operand *operand, int64_t first, int64_t count,
                        const rdl_operand_workspace *workspace, int64_t place) {
    const rdl_setup *setup = &operand->decoder.setup;
    const float unit = operand->form->unit;
    float *scales = workspace->scales + place,
          *zeros = workspace->zeros ? workspace->zeros + place : NULL;
    if (operand->scale_type >= 0) {
        operand->kernels->widen(rdl_plane_direct(setup->scales, first), operand->scale_type, count,
                                unit, scales);
    } else if (!setup->scales) {
        scales[0] =
            setup->scheme->scale == RDL_SCALE_FIXED ? setup->scheme->fixed_scale * unit : unit;
        if (zeros) zeros[0] = (float)setup->scheme->fixed_zero_point;
    } else {
        for (int64_t i = 0; i < count; i += RDL_BATCH) {
            rdl_scale_table table = {
                .scaling = {.scale = scales + i, .zero_point = zeros ? zeros + i : NULL},
                .first = first + i};
            rdl_decoder_scales(&operand->decoder, rdl_min(RDL_BATCH, count - i), &table);
        }
        if (unit != 1) operand->kernels->widen(scales, RDL_FLOAT32, count, unit, scales);
    }
}

static void repeat_entries(float *entries, int64_t count, int64_t repeat) {
    for (int64_t i = count - 1; entries && repeat > 1 && i >= 0; i--) {
        for (int64_t k = repeat - 1; k >= 0; k--)
            entries[i * repeat + k] = entries[i];
    }
}

/* Fills the workspace's scales and zero points for `count` rows, and returns their row stride. */
static int64_t load_scales(const rdl_operand *operand, int64_t first, int64_t count,
                           const rdl_operand_workspace *workspace) {
    const rdl_operand_form *form = operand->form;
    const int64_t per_row = form->per_row, scale_row = first / form->sharing_rows;
    const bool shared = (first + count - 1) / form->sharing_rows == scale_row;
    if (shared) count = 1;
    if (shared || form->sharing_rows == 1) {
        read_scales(operand, scale_row * per_row, count * per_row, workspace, 0);
    } else {
        for (int64_t row = 0; row < count; row++)
            read_scales(operand, (first + row) / form->sharing_rows * per_row, per_row, workspace,
                        row * per_row);
    }
    repeat_entries(workspace->scales, count * per_row, form->repeat);
    repeat_entries(workspace->zeros, count * per_row, form->repeat);
    /* Kernels read past the last entry, and what they find must not slow them. */
    const int64_t used = count * per_row * form->repeat;
    memset(workspace->scales + used, 0, sizeof(float[RDL_PADDING]));
    if (workspace->zeros) memset(workspace->zeros + used, 0, sizeof(float[RDL_PADDING]));
    return shared ? 0 : per_row * form->repeat;
}

static rdl_rows read_rows(const rdl_operand *operand, int64_t first, int64_t count, bool in_place,
                          const rdl_operand_workspace *workspace) {
    const rdl_operand_form *form = operand->form;
    rdl_rows rows = {.format = &form->format,
                     .codes = workspace->codes,
                     .stride = operand->row_size,
                     .count = count,
                     .depth = form->depth,
                     .scales = workspace->scales,
                     .zeros = workspace->zeros,
                     .shift = form->shift};
    if (in_place) {
        rows.codes = operand->decoder.setup.codes->bytes + first * rows.stride;
    } else {
        if (form->format.form == RDL_FORM_FLOATS) {
            rdl_decoder_values(&operand->decoder, first * rows.depth, (first + count) * rows.depth,
                               workspace->codes);
        } else {
            copy_codes(operand, first, count, workspace->codes);
        }
        memset(workspace->codes + count * rows.stride, 0, (size_t)row_size_of(form, RDL_ROW_GRAIN));
    }
    if (form->format.form != RDL_FORM_FLOATS)
        rows.scale_stride = load_scales(operand, first, rows.count, workspace);
    if (operand->scale_type >= 0 && form->sharing_rows == 1) {
        const rdl_plane *scales = operand->decoder.setup.scales;
        rows.next_scales = rdl_plane_direct(scales, (first + rows.count) * form->per_row);
        rows.next_scale_size = form->per_row * scales->bits / 8;
    }
    return rows;
}

rdl_rows rdl_operand_rows(const rdl_operand *operand, int64_t first, int64_t most,
                          const rdl_operand_workspace *workspace) {
    const int64_t safe = operand->rows_in_place - first;
    const int64_t in_place = safe >= most ? most : safe - safe % RDL_TILE_ROWS;
    return read_rows(operand, first, in_place > 0 ? in_place : most, in_place > 0, workspace);
}

rdl_rows rdl_operand_strip(const rdl_operand *operand, int64_t first, int64_t count,
                           const rdl_operand_workspace *workspace) {
    const rdl_operand_form *form = operand->form;
    const int64_t present = rdl_min(count, form->rows - first);
    if (present < count) {
        const size_t entries = (size_t)(count * form->per_row * form->repeat + RDL_PADDING);
        memset(workspace->codes, 0,
               (size_t)(count * operand->row_size + row_size_of(form, RDL_ROW_GRAIN)));
        memset(workspace->scales, 0, entries * sizeof(float));
        if (workspace->zeros) memset(workspace->zeros, 0, entries * sizeof(float));
    }
    return read_rows(operand, first, present, first + count <= operand->rows_in_place, workspace);
}
