#include "storage/blocks.h"

#include <string.h>

#include "format/block_layouts.h"

#define EACH_BYTE UINT64_C(0x0101010101010101)

enum { WIDE = 16 }; /* The bytes of a vector on any processor. */

/* How many codes of a part one block holds. */
static int codes_in_block(const rdl_scheme *scheme, rdl_part part) {
    const int values = scheme->blocks->values;
    if (part == RDL_PART_CODES) return values;
    const bool outer = part == RDL_PART_OUTER_SCALES || part == RDL_PART_OUTER_OFFSETS;
    return outer ? 1 : values / (int)scheme->group.length;
}

static void add_field(rdl_plane *plane, rdl_placed_field placed) {
    int i = plane->field_count++;
    for (; i > 0 && placed.field->shift == 0; i--)
        plane->fields[i] = plane->fields[i - 1];
    plane->fields[i] = placed;
    if (placed.field->first == 0) plane->bits += placed.field->bits;
}

void rdl_blocks_lay_out(const rdl_scheme *scheme, int64_t count, rdl_plane planes[RDL_PARTS]) {
    const rdl_block_layout *layout = scheme->blocks;
    int size = 0;
    for (int i = 0; i < RDL_MOST_BLOCK_FIELDS && layout->fields[i].bits > 0; i++) {
        const rdl_block_field *field = &layout->fields[i];
        rdl_plane *plane = &planes[field->part];
        plane->kind = RDL_PLANE_BLOCKS;
        plane->width = codes_in_block(scheme, field->part);
        plane->count = count / layout->values * plane->width;
        add_field(plane, (rdl_placed_field){field, size});
        if (field->count == 0) size += (int)plane->width * field->bits / 8;
        if (field->place + field->bits == 8) size += field->count;
    }
    for (int part = 0; part < RDL_PARTS; part++) {
        planes[part].row_size = size;
        planes[part].borrowed = part != RDL_PART_CODES;
    }
}

/* One field of consecutive blocks. Where `merge` is set, `codes` has other bits already. */
typedef struct field_move {
    uint8_t *stored, *codes;
    int64_t blocks, block_size;
    int shift;
    uint32_t flip;
    bool merge;
} field_move;

RDL_INLINE void move_whole(field_move move, int64_t size, bool write, uint8_t *restrict stored,
                           uint8_t *restrict codes, int64_t count) {
    for (int64_t i = 0; size == 1 && i < count; i++) {
        (write ? stored : codes)[i] = (uint8_t)((write ? codes : stored)[i] ^ move.flip);
    }
    for (int64_t i = 0; size == 2 && i < count; i++) {
        uint16_t code;
        memcpy(&code, (write ? codes : stored) + 2 * i, sizeof code);
        code ^= (uint16_t)move.flip;
        memcpy((write ? stored : codes) + 2 * i, &code, sizeof code);
    }
}

/* Eight codes at a time, each in a byte of a word. A product gathers or spreads their bits. */
RDL_INLINE void move_single_bits(field_move move, bool write, uint8_t *stored, uint8_t *codes,
                                 int64_t count) {
    const uint8_t flip = move.flip ? 0xFF : 0;
    for (int64_t i = 0; i < count / 8; i++) {
        uint64_t eight = 0;
        if (write || move.merge) memcpy(&eight, codes + 8 * i, sizeof eight);
        if (write) {
            const uint64_t bits = eight >> move.shift & EACH_BYTE;
            stored[i] = (uint8_t)(bits * UINT64_C(0x0102040810204080) >> 56) ^ flip;
        } else {
            const uint64_t own = (uint8_t)(stored[i] ^ flip) * EACH_BYTE & 0x8040201008040201U;
            eight |= ((own + 0x7F * EACH_BYTE) >> 7 & EACH_BYTE) << move.shift;
            memcpy(codes + 8 * i, &eight, sizeof eight);
        }
    }
}

RDL_INLINE void move_strided(field_move move, int bits, int64_t stride, bool write,
                             uint8_t *restrict stored, uint8_t *restrict codes, int64_t count) {
    const int per_byte = 8 / bits;
    const uint8_t mask = (uint8_t)((1 << bits) - 1), flip = (uint8_t)(move.flip * (0xFF / mask));
    for (; count > 0; count -= per_byte * stride, codes += per_byte * stride, stored += stride) {
        for (int64_t j = 0; j < stride; j++) {
            uint8_t byte = write ? flip : stored[j] ^ flip;
            for (int k = 0; k < per_byte; k++) {
                uint8_t *code = &codes[k * stride + j];
                if (write) {
                    byte ^= (uint8_t)((*code >> move.shift & mask) << k * bits);
                } else {
                    const uint8_t own = (uint8_t)((byte >> k * bits & mask) << move.shift);
                    *code = move.merge ? *code | own : own;
                }
            }
            if (write) stored[j] = byte;
        }
    }
}

/* The same for a stride of whole vectors. */
RDL_INLINE void move_wide(field_move move, int bits, int64_t stride, bool write, uint8_t *stored,
                          uint8_t *codes, int64_t count) {
    typedef uint64_t vector __attribute__((vector_size(WIDE)));
    const int per_byte = 8 / bits;
    const uint64_t mask = ((1U << bits) - 1) * EACH_BYTE;
    const uint64_t flip = move.flip * (UINT64_MAX / ((1U << bits) - 1));
    for (; count > 0; count -= per_byte * stride, codes += per_byte * stride, stored += stride) {
        for (int64_t j = 0; j < stride; j += WIDE) {
            vector bytes = {0};
            if (!write) memcpy(&bytes, stored + j, WIDE);
            bytes ^= flip;
            _Pragma("GCC unroll 8") for (int k = 0; k < per_byte; k++) {
                vector own = {0};
                if (write || move.merge) memcpy(&own, codes + k * stride + j, WIDE);
                if (write) bytes ^= (own >> move.shift & mask) << k * bits;
                if (!write) own |= (bytes >> k * bits & mask) << move.shift;
                if (!write) memcpy(codes + k * stride + j, &own, WIDE);
            }
            if (write) memcpy(stored + j, &bytes, WIDE);
        }
    }
}

RDL_INLINE void move_blocks(field_move move, int bits, int64_t stride, int64_t count, bool write) {
    const int64_t size = rdl_code_size(bits);
    for (int64_t block = 0; block < move.blocks; block++) {
        uint8_t *stored = move.stored + block * move.block_size;
        uint8_t *codes = move.codes + block * count * size;
        if (bits >= 8) {
            move_whole(move, size, write, stored, codes, count);
        } else if (bits == 1 && stride == 1) {
            move_single_bits(move, write, stored, codes, count);
        } else if (stride % WIDE == 0) {
            move_wide(move, bits, stride, write, stored, codes, count);
        } else {
            move_strided(move, bits, stride, write, stored, codes, count);
        }
    }
}

/* A field whose bytes hold other fields too. */
RDL_INLINE void move_shared(field_move move, const rdl_block_field *field, int64_t width,
                            int64_t count, bool write) {
    const int place = field->place;
    const uint8_t mask = (uint8_t)((1 << field->bits) - 1);
    for (int64_t block = 0; block < move.blocks; block++) {
        uint8_t *restrict stored = move.stored + block * move.block_size;
        uint8_t *restrict codes = move.codes + block * width + field->first;
        for (int64_t i = 0; i < count; i++) {
            if (write) {
                const int own = (codes[i] >> move.shift & mask) << place;
                stored[i] = (uint8_t)((stored[i] & ~(mask << place)) | own);
            } else {
                const int own = (stored[i] >> place & mask) << move.shift;
                codes[i] = (uint8_t)(move.merge ? codes[i] | own : own);
            }
        }
    }
}

/* The last branch serves any field. The others give the usual ones vector code. */
RDL_INLINE void move_field(field_move move, int bits, int64_t stride, int64_t count, bool write) {
    if (bits == 16 && count == 1) {
        move_blocks(move, 16, 0, 1, write);
    } else if (bits == 8 && count == 1) {
        move_blocks(move, 8, 0, 1, write);
    } else if (bits == 8 && count == 32) {
        move_blocks(move, 8, 0, 32, write);
    } else if (bits == 4 && stride == 16 && count == 32 && move.shift == 0 && !move.merge) {
        move.shift = 0;
        move.merge = false;
        move_blocks(move, 4, 16, 32, write);
    } else if (bits == 1 && stride == 1 && count == 32) {
        move_blocks(move, 1, 1, 32, write);
    } else if (bits == 4) {
        move_blocks(move, 4, stride, count, write);
    } else if (bits == 2) {
        move_blocks(move, 2, stride, count, write);
    } else if (bits == 1) {
        move_blocks(move, 1, stride, count, write);
    } else {
        move_blocks(move, bits, stride, count, write);
    }
}

RDL_INLINE void move_plane(const rdl_plane *plane, int64_t index, int64_t count, uint8_t *codes,
                           bool write) {
    uint8_t *first = plane->bytes + index / plane->width * plane->row_size;
    for (int i = 0; i < plane->field_count; i++) {
        const rdl_block_field *field = plane->fields[i].field;
        const field_move move = {.stored = first + plane->fields[i].start,
                                 .codes = codes,
                                 .blocks = count / plane->width,
                                 .block_size = plane->row_size,
                                 .shift = field->shift,
                                 .flip = field->flip,
                                 .merge = field->shift > 0};
        if (field->count > 0) {
            move_shared(move, field, plane->width, field->count, write);
        } else {
            move_field(move, field->bits, field->stride, plane->width, write);
        }
    }
}

void rdl_blocks_read(const rdl_plane *plane, int64_t index, int64_t count, uint8_t *codes) {
    const int64_t width = plane->width, size = rdl_code_size(plane->bits);
    uint8_t block[RDL_MOST_BLOCK_VALUES];
    while (count > 0) {
        const int64_t skipped = index % width;
        const bool whole = skipped == 0 && count >= width;
        const int64_t taken = whole ? count - count % width : rdl_min(count, width - skipped);
        move_plane(plane, index, whole ? taken : width, whole ? codes : block, false);
        if (!whole) memcpy(codes, block + skipped * size, (size_t)(taken * size));
        index += taken;
        count -= taken;
        codes += taken * size;
    }
}

void rdl_blocks_write(const rdl_plane *plane, int64_t index, int64_t count, const uint8_t *codes) {
    move_plane(plane, index, count, (uint8_t *)codes, true);
}
