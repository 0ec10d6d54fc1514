#include "storage/block_panels.h"

#include <string.h>

#include "tensor/shape.h"

#define EACH_BYTE 0x01010101U

enum { WORDS = RDL_SEGMENT / 4, LINE = 4 * RDL_PANEL_ROWS };

static bool has_kernels(rdl_block_shape shape) {
#define SHAPE(bits, group, inner_bits, offsets, table) {bits, group, inner_bits, offsets, table},
    static const rdl_block_shape shapes[] = {RDL_BLOCK_SHAPES(SHAPE)};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        if (rdl_block_shapes_equal(shapes[i], shape)) return true;
    }
    return false;
}

bool rdl_block_format_of(const rdl_scheme *scheme, int64_t width, rdl_block_format *format) {
    if (!scheme->blocks || width % RDL_SEGMENT != 0) return false;
    const rdl_element *element = &scheme->cast.element;
    format->shape =
        (rdl_block_shape){element->bits, (int)scheme->group.length,
                          rdl_scale_is_nested(scheme) ? scheme->scale_format->cast.element.bits : 0,
                          scheme->offset_format != NULL, element->entries != NULL};
    if (!has_kernels(format->shape)) return false;
    for (int code = 0; element->entries && code < element->entries->count; code++)
        format->table[code] = (uint8_t)((int)element->entries->values[code] + 128);
    return true;
}

/* A part whose `block_codes` codes in a block are `bits` wide, and lie from byte `start`. */
static rdl_plane plane_of(rdl_block_shape shape, int64_t rows, int64_t width, int bits,
                          int64_t block_codes, int64_t start) {
    const rdl_block_map map = rdl_block_map_of(shape);
    const int64_t row_codes = rdl_ceil_div(width * block_codes, map.columns);
    return (rdl_plane){.kind = RDL_PLANE_PANELS,
                       .bits = bits,
                       .count = rows * row_codes,
                       .width = row_codes,
                       .row_size = rdl_block_bytes(shape, width) / RDL_PANEL_ROWS,
                       .cell_codes = 1,
                       .borrowed = true,
                       .block = {(uint16_t)block_codes, (uint16_t)map.size, (uint16_t)start, 0}};
}

void rdl_block_panels_lay_out(rdl_block_shape shape, int64_t rows, int64_t width,
                              rdl_plane planes[RDL_PARTS]) {
    const rdl_block_map map = rdl_block_map_of(shape);
    const bool nested = shape.inner_bits > 0;
    rdl_plane *codes = &planes[RDL_PART_CODES];
    *codes = plane_of(shape, rows, width, shape.bits, map.columns, map.codes);
    codes->cell_codes = RDL_SEGMENT;
    codes->borrowed = false;
    codes->flip = shape.table ? 0 : (uint8_t)rdl_block_origin(shape);
    planes[nested ? RDL_PART_OUTER_SCALES : RDL_PART_SCALES] =
        plane_of(shape, rows, width, 16, 1, 0);
    if (shape.offsets) {
        planes[nested ? RDL_PART_OUTER_OFFSETS : RDL_PART_OFFSETS] =
            plane_of(shape, rows, width, 16, 1, RDL_BLOCK_HEAD);
    }
    if (!nested) return;
    const int64_t groups = map.columns / shape.group;
    planes[RDL_PART_SCALES] = plane_of(shape, rows, width, shape.inner_bits, groups, map.scales);
    if (shape.offsets) {
        planes[RDL_PART_OFFSETS] =
            plane_of(shape, rows, width, shape.inner_bits, groups, map.offsets);
        planes[RDL_PART_OFFSETS].block.place = map.offsets == map.scales ? 4 : 0;
    } else {
        planes[RDL_PART_SCALES].flip = (uint8_t)(1 << (shape.inner_bits - 1));
    }
}

/* Each word holds four codes. */
RDL_INLINE void move_segment(uint8_t *stored, uint8_t *codes, int bits, uint32_t flip, bool write) {
    uint32_t words[WORDS], cells[WORDS + 1] = {0};
    if (write) memcpy(words, codes, sizeof words);
    for (int64_t i = 0; !write && i < bits; i++)
        memcpy(&cells[i], stored + i * LINE, sizeof *cells);
    _Pragma("GCC unroll 8") for (int i = 0; i < WORDS; i++) {
        const int line = i * bits / 8, shift = i * bits % 8;
        const uint32_t all = (1U << bits) - 1, low = (all & 0xFFU >> shift) * EACH_BYTE;
        const uint32_t high = all * EACH_BYTE ^ low;
        if (write) {
            cells[line] |= ((words[i] ^ flip) & low) << shift;
            cells[line + 1] |= ((words[i] ^ flip) & high) >> (8 - shift);
        } else {
            words[i] =
                ((cells[line] >> shift & low) | (cells[line + 1] << (8 - shift) & high)) ^ flip;
        }
    }
    for (int64_t i = 0; write && i < bits; i++)
        memcpy(stored + i * LINE, &cells[i], sizeof *cells);
    if (!write) memcpy(codes, words, sizeof words);
}

/* `bits` is that of the codes, or 8 for any inner scale, or 16. */
RDL_INLINE void move_cells(const rdl_plane *plane, int bits, int64_t row, int64_t column,
                           int64_t count, uint8_t *codes, bool write) {
    const int64_t unit = bits < 8 ? RDL_SEGMENT : 1, size = bits < 8 ? 4 : bits / 8;
    const int64_t step = bits < 8 ? bits * LINE : size * RDL_PANEL_ROWS;
    const int64_t lane = row % RDL_PANEL_ROWS, block_codes = plane->block.codes;
    const int64_t block_size = plane->block.size;
    const int place = plane->block.place, mask = plane->bits > 4 ? 0xFF : 15 << place;
    const uint8_t flip = plane->flip;
    uint8_t *block = plane->bytes + (row - lane) * plane->row_size +
                     (column >> __builtin_ctz(plane->block.codes)) * block_size +
                     plane->block.start + lane * size;
    const bool ends_row = column + count == plane->width;
    for (column &= block_codes - 1; count > 0; count -= unit) {
        uint8_t *stored = block + column / unit * step;
        if (bits < 8) move_segment(stored, codes, bits, flip * EACH_BYTE, write);
        if (bits == 16) memcpy(write ? stored : codes, write ? codes : stored, 2);
        if (bits == 8 && write) *stored = (uint8_t)((*stored & ~mask) | (*codes ^ flip) << place);
        if (bits == 8 && !write) *codes = (uint8_t)((*stored & mask) >> place ^ flip);
        codes += bits < 8 ? RDL_SEGMENT : size;
        column += unit;
        if (column < block_codes) continue;
        column = 0;
        block += block_size;
    }
    for (; bits == 8 && write && ends_row && column > 0 && column < block_codes; column++)
        block[column * step] &= (uint8_t)~mask;
}

RDL_INLINE void move_any(const rdl_plane *plane, int64_t row, int64_t column, int64_t count,
                         uint8_t *codes, bool write) {
    if (plane->bits == 16) {
        move_cells(plane, 16, row, column, count, codes, write);
    } else if (plane->cell_codes == 1) {
        move_cells(plane, 8, row, column, count, codes, write);
    } else {
        _Pragma("GCC unroll 8") for (int bits = 2; bits <= 6; bits++) {
            if (plane->bits == bits) move_cells(plane, bits, row, column, count, codes, write);
        }
    }
}

void rdl_block_panels_move(const rdl_plane *plane, int64_t row, int64_t column, int64_t count,
                           uint8_t *codes, bool write) {
    if (write) move_any(plane, row, column, count, codes, true);
    if (!write) move_any(plane, row, column, count, codes, false);
}
