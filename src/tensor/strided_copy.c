/* Memory sets the pace here, so vectors of 16 bytes, which every processor has, are enough. */
#include "tensor/strided_copy.h"

#include <stdlib.h>
#include <string.h>

#include "kernels/runs.h"

#define SPECIALISED static inline __attribute__((always_inline))

enum { VECTOR = 16, LINE = 64, MOST_LANES = VECTOR / 2 };

typedef uint16_t eight __attribute__((vector_size(VECTOR)));
typedef uint32_t four __attribute__((vector_size(VECTOR)));
typedef uint64_t two __attribute__((vector_size(VECTOR)));

#ifdef __clang__
#define SHUFFLE(type, x, y, ...) ((two)__builtin_shufflevector((type)(x), (type)(y), __VA_ARGS__))
#else
#define SHUFFLE(type, x, y, ...) ((two)__builtin_shuffle((type)(x), (type)(y), (type){__VA_ARGS__}))
#endif

SPECIALISED void copy(char *strided, char *dense, int64_t size, bool write) {
    memcpy(write ? strided : dense, write ? dense : strided, (size_t)size);
}

/* Takes values from `x` and `y` in turn. */
SPECIALISED void interleave(two x, two y, int64_t size, two out[2]) {
    if (size == 2) {
        out[0] = SHUFFLE(eight, x, y, 0, 8, 1, 9, 2, 10, 3, 11);
        out[1] = SHUFFLE(eight, x, y, 4, 12, 5, 13, 6, 14, 7, 15);
    } else if (size == 4) {
        out[0] = SHUFFLE(four, x, y, 0, 4, 1, 5);
        out[1] = SHUFFLE(four, x, y, 2, 6, 3, 7);
    } else {
        out[0] = SHUFFLE(two, x, y, 0, 2);
        out[1] = SHUFFLE(two, x, y, 1, 3);
    }
}

/* A square whose side is a vector. */
SPECIALISED void transpose_square(const char *from, int64_t from_stride, char *to,
                                  int64_t to_stride, int64_t size) {
    const int64_t lanes = VECTOR / size;
    two rows[MOST_LANES] = {0}, mixed[MOST_LANES] = {0};
    for (int64_t i = 0; i < lanes; i++)
        memcpy(&rows[i], from + i * from_stride, VECTOR);
    for (int64_t width = size; width < VECTOR; width *= 2) {
        for (int64_t i = 0; i < lanes / 2; i++)
            interleave(rows[i], rows[i + lanes / 2], size, mixed + 2 * i);
        for (int64_t i = 0; i < lanes; i++)
            rows[i] = mixed[i];
    }
    for (int64_t i = 0; i < lanes; i++)
        memcpy(to + i * to_stride, &rows[i], VECTOR);
}

/* The processor cannot foresee jumps from column to column, so each tile asks for `row` of the
 * next. That may lie past the tensor, which a prefetch allows and a pointer does not. */
SPECIALISED void ask_ahead(rdl_block b, int64_t row, int64_t column, int64_t size) {
    const int64_t offset = row * b.row_stride + (LINE / size + column) * b.column_stride;
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    __builtin_prefetch((const void *)((uintptr_t)b.strided + (uintptr_t)offset), 0, 2);
}

/* A square whose side is a cache line. Lines that are a power of two apart share a cache set, so
 * each is read or written at one go. */
SPECIALISED void transpose_tile(rdl_block b, int64_t size, bool write) {
    const int64_t side = LINE / size, lanes = VECTOR / size;
    const int64_t from_stride = write ? b.pitch : b.column_stride;
    const int64_t to_stride = write ? b.column_stride : b.pitch;
    const char *from = write ? b.dense : b.strided;
    char *to = write ? b.strided : b.dense;
    _Alignas(LINE) char tile[LINE / 2][LINE];
    for (int64_t i = 0; i < side; i += lanes) {
        for (int64_t j = 0; j < side; j += lanes) {
            transpose_square(from + i * from_stride + j * size, from_stride, tile[j] + i * size,
                             LINE, size);
            for (int64_t k = 0; k < lanes; k += 4)
                ask_ahead(b, side - 1, i + (j + k) / 4, size);
        }
    }
    for (int64_t j = 0; j < side; j++)
        memcpy(to + j * to_stride, tile[j], LINE);
}

SPECIALISED rdl_block part_of(rdl_block b, int64_t top, int64_t left, int64_t side, int64_t size) {
    b.strided += top * b.row_stride + left * b.column_stride;
    b.dense += top * b.pitch + left * size;
    b.rows = rdl_min(side, b.rows - top);
    b.columns = rdl_min(side, b.columns - left);
    return b;
}

SPECIALISED void copy_by_columns(rdl_block b, int64_t size, bool write) {
    for (int64_t column = 0; column < b.columns; column++) {
        for (int64_t row = 0; row < b.rows; row++) {
            copy(b.strided + row * b.row_stride + column * b.column_stride,
                 b.dense + row * b.pitch + column * size, size, write);
        }
    }
}

SPECIALISED void copy_by_rows(rdl_block b, int64_t size, bool write) {
    for (int64_t row = 0; row < b.rows; row++) {
        char *strided = b.strided + row * b.row_stride, *dense = b.dense + row * b.pitch;
        if (b.column_stride == size) {
            copy(strided, dense, b.columns * size, write);
            continue;
        }
        for (int64_t column = 0; column < b.columns; column++)
            copy(strided + column * b.column_stride, dense + column * size, size, write);
    }
}

/* Less than a tile. The last square on each side overlaps the one before it. */
SPECIALISED void copy_edge(rdl_block b, int64_t size, bool write) {
    const int64_t lanes = VECTOR / size;
    for (int64_t column = 0; column < b.columns; column++)
        ask_ahead(b, b.rows - 1, column, size);
    if (b.row_stride != size || b.rows < lanes || b.columns < lanes) {
        if (b.rows > b.columns) copy_by_columns(b, size, write);
        if (b.rows <= b.columns) copy_by_rows(b, size, write);
        return;
    }
    for (int64_t left = 0; left < b.columns; left += lanes) {
        for (int64_t top = 0; top < b.rows; top += lanes) {
            const rdl_block s = part_of(b, rdl_min(top, b.rows - lanes),
                                        rdl_min(left, b.columns - lanes), lanes, size);
            if (write) transpose_square(s.dense, s.pitch, s.strided, s.column_stride, size);
            if (!write) transpose_square(s.strided, s.column_stride, s.dense, s.pitch, size);
        }
    }
}

/* For columns that are nearly dense. */
SPECIALISED void copy_transposed(rdl_block b, int64_t size, bool write) {
    const int64_t side = LINE / size;
    const bool straddles = ((uintptr_t)b.strided | (uintptr_t)b.column_stride) % LINE != 0;
    for (int64_t left = 0; left < b.columns; left += side) {
        for (int64_t column = left; straddles && column < left + side; column++)
            ask_ahead(b, 0, column, size);
        for (int64_t top = 0; top < b.rows; top += side) {
            const rdl_block tile = part_of(b, top, left, side, size);
            const bool whole = b.row_stride == size && tile.rows == side && tile.columns == side;
            if (whole) transpose_tile(tile, size, write);
            if (!whole) copy_edge(tile, size, write);
        }
    }
}

/* Pixels of a few channels, with no gaps. The compiler shuffles them, given their number. */
SPECIALISED void copy_channels(rdl_block b, int64_t channels, int64_t size, bool write) {
    b.rows = channels;
    b.row_stride = size;
    b.column_stride = channels * size;
    copy_by_columns(b, size, write);
}

SPECIALISED void copy_block(rdl_block b, int64_t size, bool write) {
    const bool pixels = b.row_stride == size && b.column_stride == b.rows * size;
    if (b.rows == 1 || b.column_stride == size || llabs(b.row_stride) >= llabs(b.column_stride)) {
        copy_by_rows(b, size, write);
    } else if (pixels && b.rows == 2) {
        copy_channels(b, 2, size, write);
    } else if (pixels && b.rows == 3) {
        copy_channels(b, 3, size, write);
    } else if (pixels && b.rows == 4) {
        copy_channels(b, 4, size, write);
    } else {
        copy_transposed(b, size, write);
    }
}

SPECIALISED void copy_sized(const rdl_block *block, int64_t size, bool write) {
    if (write) copy_block(*block, size, true);
    if (!write) copy_block(*block, size, false);
}

void rdl_block_copy(const rdl_block *block, int64_t size, bool write) {
    if (size == 2) copy_sized(block, 2, write);
    if (size == 4) copy_sized(block, 4, write);
    if (size == 8) copy_sized(block, 8, write);
}
