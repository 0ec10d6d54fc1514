#include "storage/plane.h"

#include <string.h>

#include "kernels/matmul/prepared.h"
#include "storage/blocks.h"
#include "storage/panels.h"

enum { PIECE = 16 };

rdl_plane rdl_plane_packed(int bits, int64_t count, int64_t width) {
    if (count == 0 || width * bits % 8 == 0) width = rdl_max(count, 1); /* No padding: one row. */
    return (rdl_plane){.kind = RDL_PLANE_PACKED,
                       .bits = bits,
                       .count = count,
                       .width = width,
                       .row_size = (width * bits + 7) / 8};
}

rdl_plane rdl_plane_high_first(int64_t count, uint8_t filler) {
    rdl_plane plane = rdl_plane_packed(4, count, count);
    plane.kind = RDL_PLANE_HIGH_FIRST;
    plane.filler = filler;
    return plane;
}

int64_t rdl_plane_size(const rdl_plane *plane) {
    if (plane->bits == 0 || plane->borrowed) return 0;
    const int64_t rows = plane->count / plane->width;
    return (plane->kind == RDL_PLANE_PANELS ? rdl_ceil_div(rows, RDL_PANEL_ROWS) * RDL_PANEL_ROWS
                                            : rows) *
           plane->row_size;
}

bool rdl_plane_can_split(const rdl_plane *plane, int64_t index) {
    if (plane->kind == RDL_PLANE_HIGH_FIRST) return index % 2 == 0;
    if (plane->kind == RDL_PLANE_PANELS) return index % plane->cell_codes == 0;
    if (plane->kind == RDL_PLANE_BLOCKS) return index % plane->width == 0;
    return plane->bits % 8 == 0 || index % plane->width * plane->bits % 8 == 0;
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

/* Short rows are packed many at a time, as one sequence: each is first lengthened with zeros, to
 * the `stride` codes that end on a byte. Such a row may have more bytes than the plane stores. */
typedef struct row_batch {
    int64_t rows;
    int64_t stride, size; /* The codes and the bytes of a lengthened row. */
} row_batch;

/* The whole rows to take next, of `count` codes from `at`; none unless that pays. */
static row_batch batch_at(const rdl_plane *plane, cursor at, int64_t count) {
    if (at.column > 0 || count / 2 < plane->width) return (row_batch){0};
    const int64_t unit = 8 >> __builtin_ctz((unsigned)plane->bits | 8);
    const int64_t stride = (plane->width + unit - 1) & -unit;
    return (row_batch){rdl_min(count / plane->width, RDL_SPAN / stride), stride,
                       stride * plane->bits / 8};
}

/* Rows of `size` bytes move in whole pieces, so both sides are padded. */
typedef struct row_copy {
    int64_t rows, size;
    int64_t from_stride, to_stride;
} row_copy;

RDL_INLINE void copy_pieces(row_copy copy, const uint8_t *from, uint8_t *to, int64_t pieces,
                            size_t zeros) {
    for (; copy.rows > 0; copy.rows--, from += copy.from_stride, to += copy.to_stride) {
        for (int64_t i = 0; i < pieces; i++)
            memcpy(to + i * PIECE, from + i * PIECE, PIECE);
        memset(to + copy.size, 0, zeros);
    }
}

/* Puts `zeros` zero bytes after each row, or as many as there is room for. */
RDL_INLINE void copy_rows(row_copy copy, const void *from, void *to, size_t zeros) {
    if (copy.size <= PIECE) {
        copy_pieces(copy, from, to, 1, zeros);
    } else if (copy.size <= 2 * (int64_t)PIECE) {
        copy_pieces(copy, from, to, 2, zeros);
    } else {
        copy_pieces(copy, from, to, (copy.size + PIECE - 1) / PIECE, zeros);
    }
}

static void read_rows(const rdl_wide_kernels *kernels, const rdl_plane *plane, row_batch batch,
                      const uint8_t *bytes, uint8_t *codes) {
    const int64_t size = rdl_code_size(plane->bits), rows = batch.rows;
    rdl_code_buffer long_codes, long_bytes;
    if (batch.size > plane->row_size) {
        memcpy(long_codes.codes, bytes, (size_t)(rows * plane->row_size)); /* For its padding. */
        copy_rows((row_copy){rows, plane->row_size, plane->row_size, batch.size}, long_codes.codes,
                  long_bytes.codes, 0);
        bytes = (const uint8_t *)long_bytes.codes;
    }
    kernels->unpack(bytes, 0, plane->bits, rows * batch.stride, long_codes.codes);
    const int64_t row = plane->width * size;
    copy_rows((row_copy){rows, row, batch.stride * size, row}, long_codes.codes, codes, 0);
}

static void write_rows(const rdl_wide_kernels *kernels, const rdl_plane *plane, row_batch batch,
                       const uint8_t *codes, uint8_t *bytes) {
    const int64_t size = rdl_code_size(plane->bits), rows = batch.rows;
    rdl_code_buffer long_codes, long_bytes;
    const row_copy lengthen = {rows, plane->width * size, plane->width * size, batch.stride * size};
    if (size == 1) copy_rows(lengthen, codes, long_codes.codes, 8);
    if (size > 1) copy_rows(lengthen, codes, long_codes.codes, 8 * sizeof(uint32_t));
    const bool too_long = batch.size > plane->row_size;
    kernels->pack(long_codes.codes, plane->bits, rows * batch.stride,
                  too_long ? (uint8_t *)long_bytes.codes : bytes, 0);
    if (!too_long) return;
    copy_rows((row_copy){rows, plane->row_size, batch.size, plane->row_size}, long_bytes.codes,
              long_codes.codes, 0);
    memcpy(bytes, long_codes.codes, (size_t)(rows * plane->row_size));
}

static void read_packed(const rdl_wide_kernels *kernels, const rdl_plane *plane, cursor at,
                        int64_t count, uint8_t *codes) {
    while (count > 0) {
        const row_batch batch = batch_at(plane, at, count);
        const int64_t rows = rdl_max(batch.rows, 1);
        const int64_t taken = rdl_min(count, rows * plane->width - at.column);
        if (batch.rows > 0) {
            read_rows(kernels, plane, batch, at.row, codes);
        } else {
            kernels->unpack(at.row, at.column * plane->bits, plane->bits, taken, codes);
        }
        codes += taken * rdl_code_size(plane->bits);
        count -= taken;
        at = (cursor){at.row + rows * plane->row_size, 0};
    }
}

static void write_packed(const rdl_wide_kernels *kernels, const rdl_plane *plane, cursor at,
                         int64_t count, uint8_t *codes) {
    const int size = rdl_code_size(plane->bits);
    while (count > 0) {
        const row_batch batch = batch_at(plane, at, count);
        const int64_t rows = rdl_max(batch.rows, 1);
        const int64_t taken = rdl_min(count, rows * plane->width - at.column);
        if (batch.rows > 0) {
            write_rows(kernels, plane, batch, codes, at.row);
        } else {
            /* Packing overwrites what follows its codes, which may be the next row. */
            rdl_code_buffer row;
            void *own = taken < count ? memcpy(row.codes, codes, (size_t)(taken * size)) : codes;
            kernels->pack(own, plane->bits, taken, at.row, at.column * plane->bits);
        }
        codes += taken * size;
        count -= taken;
        at = (cursor){at.row + rows * plane->row_size, 0};
    }
}

void rdl_plane_read(const rdl_wide_kernels *kernels, const rdl_plane *plane, int64_t index,
                    int64_t count, rdl_code_buffer *buffer) {
    const int size = rdl_code_size(plane->bits);
    uint8_t *codes = (uint8_t *)buffer->codes;
    if (rdl_plane_is_direct(plane)) {
        memcpy(codes, rdl_plane_direct(plane, index), (size_t)(count * size));
    } else if (plane->kind == RDL_PLANE_HIGH_FIRST) {
        read_high_first(kernels, plane, index, count, codes);
    } else if (plane->kind == RDL_PLANE_BLOCKS) {
        rdl_blocks_read(plane, index, count, codes);
    } else if (plane->kind == RDL_PLANE_PANELS) {
        rdl_panels_read(plane, index, count, codes);
    } else {
        read_packed(kernels, plane, cursor_at(plane, index), count, codes);
    }
}

void rdl_plane_write(const rdl_wide_kernels *kernels, const rdl_plane *plane, int64_t index,
                     int64_t count, rdl_code_buffer *buffer) {
    uint8_t *codes = (uint8_t *)buffer->codes;
    if (rdl_plane_is_direct(plane)) {
        memcpy(rdl_plane_direct(plane, index), codes, (size_t)(count * rdl_code_size(plane->bits)));
    } else if (plane->kind == RDL_PLANE_HIGH_FIRST) {
        write_high_first(kernels, plane, index, count, codes);
    } else if (plane->kind == RDL_PLANE_BLOCKS) {
        rdl_blocks_write(plane, index, count, codes);
    } else if (plane->kind == RDL_PLANE_PANELS) {
        rdl_panels_write(plane, index, count, codes);
    } else {
        write_packed(kernels, plane, cursor_at(plane, index), count, codes);
    }
}

void rdl_plane_copy(const rdl_wide_kernels *kernels, const rdl_plane *from, int64_t first,
                    const rdl_plane *to) {
    rdl_code_buffer buffer;
    for (int64_t index = 0; index < to->count; index += RDL_SPAN) {
        const int64_t count = rdl_min(RDL_SPAN, to->count - index);
        rdl_plane_read(kernels, from, first + index, count, &buffer);
        rdl_plane_write(kernels, to, index, count, &buffer);
    }
}
