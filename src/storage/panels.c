#include "storage/panels.h"

#include <string.h>

#include "storage/block_panels.h"

#define LOW_HALVES 0x0F0F0F0FU

/* The values of a row that share a scale, or 0 if groups do not lie within rows. */
static int64_t group_length(const rdl_scheme *scheme, int64_t width) {
    const rdl_group group = scheme->group;
    switch (group.kind) {
    case RDL_GROUP_ROW: return width;
    case RDL_GROUP_AXIS: return group.axis == 0 || group.axis == -2 ? width : 0;
    case RDL_GROUP_RUN: return rdl_min(group.length, width);
    case RDL_GROUP_FLAT: return group.length;
    case RDL_GROUP_TENSOR:
    case RDL_GROUP_TILE: break;
    }
    return 0;
}

const char *rdl_panels_fault(const rdl_scheme *scheme, rdl_shape shape) {
    const int bits = scheme->cast.element.bits;
    if (shape.rank != 2 || shape.sizes[0] == 0 || shape.sizes[1] == 0)
        return "a matrix with values";
    rdl_block_format blocks;
    if (rdl_block_format_of(scheme, shape.sizes[1], &blocks)) return NULL;
    if (scheme->blocks && (rdl_scale_is_nested(scheme) || scheme->offset_format || bits % 4 != 0))
        return "rows of a multiple of 32 values";
    if (bits != 4 && bits != 8) return "codes of 4 or 8 bits, or one of GGUF's types";
    if (!rdl_scale_is_computed(scheme) || rdl_scale_is_nested(scheme) || scheme->offset_format ||
        scheme->scale_format->cast.element.type == RDL_TYPE_OTHER) {
        return "one level of scales in fp32, fp16, bf16 or e8m0, and no offsets";
    }
    const int64_t length = group_length(scheme, shape.sizes[1]);
    if (length == 0 || length % RDL_SEGMENT != 0 || shape.sizes[1] % length != 0) {
        return "rows that are whole groups, each a multiple of 32 values";
    }
    return NULL;
}

static int cell_size(const rdl_plane *plane) {
    return plane->cell_codes == 1 ? rdl_code_size(plane->bits) : 4;
}

static rdl_plane plane_of(int bits, int cell_codes, int64_t rows, int64_t width) {
    rdl_plane plane = {.kind = RDL_PLANE_PANELS,
                       .bits = bits,
                       .count = rows * width,
                       .width = width,
                       .cell_codes = (uint8_t)cell_codes};
    plane.row_size = width / cell_codes * cell_size(&plane);
    return plane;
}

rdl_plane rdl_panels_of_bytes(int64_t rows, int64_t width) { return plane_of(8, 4, rows, width); }

void rdl_panels_lay_out(const rdl_scheme *scheme, rdl_shape shape, rdl_plane planes[RDL_PARTS]) {
    const rdl_element *element = &scheme->cast.element;
    const int64_t rows = shape.sizes[0], width = shape.sizes[1];
    rdl_block_format blocks;
    if (rdl_block_format_of(scheme, width, &blocks)) {
        rdl_block_panels_lay_out(blocks.shape, rows, width, planes);
        return;
    }
    const int64_t groups = width / rdl_max(1, group_length(scheme, width));
    planes[RDL_PART_CODES] = plane_of(element->bits, 32 / element->bits, rows, width);
    if (element->kind == RDL_ELEMENT_INTEGER && element->is_signed) {
        planes[RDL_PART_CODES].flip = element->bits == 4 ? 0x88 : 0x80;
    }
    planes[RDL_PART_SCALES] = plane_of(scheme->scale_format->cast.element.bits, 1, rows, groups);
    if (rdl_scheme_stores_zero_points(scheme)) {
        planes[RDL_PART_ZERO_POINTS] = plane_of(element->bits, 1, rows, groups);
        planes[RDL_PART_ZERO_POINTS].flip =
            planes[RDL_PART_CODES].flip & (uint8_t)((1 << element->bits) - 1);
    }
}

/* Moves `count` whole cells of `size` bytes, which are `cell_codes` codes each. */
RDL_INLINE void move_cells(uint8_t *stored, uint8_t *codes, int64_t count, size_t size,
                           bool nibbles, uint32_t flip, bool write) {
    for (; count > 0; count--, stored += RDL_PANEL_ROWS * size, codes += size << nibbles) {
        uint32_t cell = 0, high = 0;
        memcpy(&cell, write ? codes : stored, size);
        if (write && nibbles) memcpy(&high, codes + size, size);
        cell = (cell | high << 4) ^ flip;
        if (!write && nibbles) {
            high = cell >> 4 & LOW_HALVES;
            cell &= LOW_HALVES;
            memcpy(codes + size, &high, size);
        }
        memcpy(write ? stored : codes, &cell, size);
    }
}

RDL_INLINE void move_row(const rdl_plane *plane, int64_t row, int64_t column, int64_t count,
                         uint8_t *codes, bool write) {
    if (plane->block.codes > 0) {
        rdl_block_panels_move(plane, row, column, count, codes, write);
        return;
    }
    const int64_t size = cell_size(plane), lane = row % RDL_PANEL_ROWS,
                  cells = count / plane->cell_codes;
    uint8_t *stored = plane->bytes + (row - lane) * plane->row_size +
                      (column / plane->cell_codes * RDL_PANEL_ROWS + lane) * size;
    const uint32_t flip = plane->flip * 0x01010101U;
    if (plane->cell_codes == 8) {
        move_cells(stored, codes, cells, 4, true, flip, write);
    } else if (size == 4) {
        move_cells(stored, codes, cells, 4, false, flip, write);
    } else if (size == 2) {
        move_cells(stored, codes, cells, 2, false, flip, write);
    } else {
        move_cells(stored, codes, cells, 1, false, flip, write);
    }
}

/* Codes of one cell, but not all of them. */
static void move_some(const rdl_plane *plane, int64_t row, int64_t column, int64_t count,
                      uint8_t *codes, bool write) {
    uint8_t cell[RDL_SEGMENT];
    const int64_t skipped = column % plane->cell_codes;
    move_row(plane, row, column - skipped, plane->cell_codes, cell, false);
    memcpy(write ? cell + skipped : codes, write ? codes : cell + skipped, (size_t)count);
    if (write) move_row(plane, row, column - skipped, plane->cell_codes, cell, true);
}

RDL_INLINE void move_codes(const rdl_plane *plane, int64_t index, int64_t count, uint8_t *codes,
                           bool write) {
    const int64_t rows = plane->count / plane->width, unit = plane->cell_codes;
    while (count > 0) {
        const int64_t row = index / plane->width, column = index % plane->width;
        int64_t taken =
            rdl_min(count, column % unit ? unit - column % unit : plane->width - column);
        if (taken >= unit) taken -= taken % unit;
        const int64_t last = write && row == rows - 1 ? row | (RDL_PANEL_ROWS - 1) : row;
        for (int64_t each = row; each <= last; each++) {
            if (taken < unit) move_some(plane, each, column, taken, codes, write);
            if (taken >= unit) move_row(plane, each, column, taken, codes, write);
        }
        codes += taken * rdl_code_size(plane->bits);
        index += taken;
        count -= taken;
    }
}

void rdl_panels_read(const rdl_plane *plane, int64_t index, int64_t count, uint8_t *codes) {
    move_codes(plane, index, count, codes, false);
}

void rdl_panels_write(const rdl_plane *plane, int64_t index, int64_t count, const uint8_t *codes) {
    move_codes(plane, index, count, (uint8_t *)codes, true);
}
