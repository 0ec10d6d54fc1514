#include "ops/plane.h"

#include <string.h>

enum { HALF_BLOCK = RDL_GGUF_BLOCK / 2 };

rdl_plane rdl_plane_packed(int bits, int64_t count, int64_t width) {
    if (count == 0 || width * bits % 8 == 0) width = rdl_max(count, 1); /* No padding: one row. */
    return (rdl_plane){RDL_PLANE_PACKED, NULL, bits, count, width, (width * bits + 7) / 8, 0, 0};
}

rdl_plane rdl_plane_high_first(int64_t count, uint8_t filler) {
    rdl_plane plane = rdl_plane_packed(4, count, count);
    plane.kind = RDL_PLANE_HIGH_FIRST;
    plane.filler = filler;
    return plane;
}

rdl_plane rdl_plane_gguf_codes(const rdl_scheme *scheme, int64_t count) {
    const int bits = scheme->cast.element.bits;
    const int64_t size = (scheme->scale_format->cast.element.bits + RDL_GGUF_BLOCK * bits) / 8;
    /* Q4_0 adds 8 to each code, which flips its top bit. */
    const uint8_t flip = scheme->cast.element.kind == RDL_ELEMENT_INTEGER ? 0x88 : 0;
    return (rdl_plane){RDL_PLANE_GGUF_CODES, NULL, bits, count, RDL_GGUF_BLOCK, size, 0, flip};
}

/* A block starts with its scale. */
static int gguf_scale_size(const rdl_plane *plane) {
    if (plane->kind == RDL_PLANE_GGUF_SCALES) return plane->bits / 8;
    return (int)plane->row_size - RDL_GGUF_BLOCK * plane->bits / 8;
}

rdl_plane rdl_plane_gguf_scales(const rdl_plane *codes) {
    const int64_t blocks = codes->count / RDL_GGUF_BLOCK;
    const int bits = 8 * gguf_scale_size(codes);
    return (rdl_plane){RDL_PLANE_GGUF_SCALES, NULL, bits, blocks, 1, codes->row_size, 0, 0};
}

int64_t rdl_plane_size(const rdl_plane *plane) {
    if (plane->bits == 0 || plane->kind == RDL_PLANE_GGUF_SCALES) return 0;
    return plane->count / plane->width * plane->row_size;
}

bool rdl_plane_can_split(const rdl_plane *plane, int64_t index) {
    if (plane->kind == RDL_PLANE_HIGH_FIRST) return index % 2 == 0;
    if (plane->kind != RDL_PLANE_PACKED) return index % plane->width == 0;
    return plane->bits % 8 == 0 || index % plane->width * plane->bits % 8 == 0;
}

static void read_q4_block(const uint8_t *restrict bytes, uint8_t *restrict codes, uint8_t flip) {
    for (int j = 0; j < HALF_BLOCK; j++) {
        codes[j] = (bytes[j] ^ flip) & 15;
        codes[j + HALF_BLOCK] = (uint8_t)(bytes[j] ^ flip) >> 4;
    }
}

static void write_q4_block(uint8_t *restrict bytes, const uint8_t *restrict codes, uint8_t flip) {
    for (int j = 0; j < HALF_BLOCK; j++) {
        bytes[j] = (uint8_t)((codes[j] | codes[j + HALF_BLOCK] << 4) ^ flip);
    }
}

static void move_gguf(const rdl_plane *plane, int64_t index, int64_t count, uint8_t *codes,
                      bool write) {
    uint8_t *block = plane->bytes + index / plane->width * plane->row_size;
    const int scale_size = gguf_scale_size(plane);
    for (int64_t i = 0; i < count; i += plane->width, block += plane->row_size) {
        uint8_t *stored = block + scale_size;
        if (plane->kind == RDL_PLANE_GGUF_SCALES && scale_size == 2) {
            memcpy(write ? block : codes + 2 * i, write ? codes + 2 * i : block, 2);
        } else if (plane->kind == RDL_PLANE_GGUF_SCALES) {
            memcpy(write ? block : codes + i, write ? codes + i : block, 1);
        } else if (plane->bits == 8) {
            memcpy(write ? stored : codes + i, write ? codes + i : stored, RDL_GGUF_BLOCK);
        } else if (write) {
            write_q4_block(stored, codes + i, plane->flip);
        } else {
            read_q4_block(stored, codes + i, plane->flip);
        }
    }
}

static void read_high_first(const rdl_wide_kernels *kernels, const rdl_plane *plane, int64_t index,
                            int64_t count, uint8_t *codes) {
    const uint8_t *bytes = plane->bytes + index / 2;
    if (index % 2 != 0 && count > 0) {
        *codes++ = *bytes++ & 15;
        count--;
    }
    kernels->unpack_high_first(bytes, count / 2, codes);
    if (count % 2 != 0) codes[count - 1] = bytes[count / 2] >> 4;
}

static void write_high_first(const rdl_wide_kernels *kernels, const rdl_plane *plane, int64_t index,
                             int64_t count, const uint8_t *codes) {
    uint8_t *bytes = plane->bytes + index / 2;
    if (index % 2 != 0 && count > 0) {
        *bytes = (uint8_t)((*bytes & 0xF0) | *codes++);
        bytes++;
        count--;
    }
    kernels->pack_high_first(codes, count / 2, bytes);
    if (count % 2 != 0) bytes[count / 2] = (uint8_t)(codes[count - 1] << 4 | plane->filler);
}

/* A place in a packed plane. */
typedef struct cursor {
    uint8_t *row;
    int64_t column;
} cursor;

static cursor cursor_at(const rdl_plane *plane, int64_t index) {
    const int64_t row = index < plane->width ? 0 : index / plane->width;
    return (cursor){plane->bytes + row * plane->row_size, index - row * plane->width};
}

void rdl_plane_read(const rdl_wide_kernels *kernels, const rdl_plane *plane, int64_t index,
                    int64_t count, rdl_code_buffer *buffer) {
    const int size = rdl_code_size(plane->bits);
    uint8_t *codes = (uint8_t *)buffer->codes;
    const void *direct = rdl_plane_direct(plane, index);
    if (direct) {
        memcpy(codes, direct, (size_t)(count * size));
    } else if (plane->kind == RDL_PLANE_HIGH_FIRST) {
        read_high_first(kernels, plane, index, count, codes);
    } else if (plane->kind != RDL_PLANE_PACKED) {
        move_gguf(plane, index, count, codes, false);
    } else {
        for (cursor at = cursor_at(plane, index); count > 0;) {
            const int64_t taken = rdl_min(count, plane->width - at.column);
            kernels->unpack(at.row, at.column * plane->bits, plane->bits, taken, codes);
            codes += taken * size;
            count -= taken;
            at = (cursor){at.row + plane->row_size, 0};
        }
    }
}

static void write_packed(const rdl_wide_kernels *kernels, const rdl_plane *plane, cursor at,
                         int64_t count, uint8_t *codes) {
    const int size = rdl_code_size(plane->bits);
    while (at.column + count > plane->width) {
        /* Packing overwrites what follows its codes, here the next row. */
        rdl_code_buffer row;
        const int64_t taken = plane->width - at.column;
        memcpy(row.codes, codes, (size_t)(taken * size));
        kernels->pack(row.codes, plane->bits, taken, at.row, at.column * plane->bits);
        codes += taken * size;
        count -= taken;
        at = (cursor){at.row + plane->row_size, 0};
    }
    kernels->pack(codes, plane->bits, count, at.row, at.column * plane->bits);
}

void rdl_plane_write(const rdl_wide_kernels *kernels, const rdl_plane *plane, int64_t index,
                     int64_t count, rdl_code_buffer *buffer) {
    uint8_t *codes = (uint8_t *)buffer->codes;
    void *direct = rdl_plane_direct(plane, index);
    if (direct) {
        memcpy(direct, codes, (size_t)(count * rdl_code_size(plane->bits)));
    } else if (plane->kind == RDL_PLANE_HIGH_FIRST) {
        write_high_first(kernels, plane, index, count, codes);
    } else if (plane->kind != RDL_PLANE_PACKED) {
        move_gguf(plane, index, count, codes, true);
    } else {
        write_packed(kernels, plane, cursor_at(plane, index), count, codes);
    }
}
