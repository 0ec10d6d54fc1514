/* A plane is one sequence of codes in a caller's buffer. Only this folder knows byte layouts. */
#ifndef RDL_STORAGE_PLANE_H
#define RDL_STORAGE_PLANE_H

#include <roundel/quantized.h>

#include "kernels/kernels.h"

/* The most codes that one read or write moves. */
enum { RDL_SPAN = 2048 };

enum { RDL_PARTS = RDL_PART_OUTER_OFFSETS + 1 };

typedef struct rdl_code_buffer {
    _Alignas(64) uint32_t codes[RDL_SPAN + RDL_PADDING];
} rdl_code_buffer;

typedef enum rdl_plane_kind {
    RDL_PLANE_PACKED,
    RDL_PLANE_HIGH_FIRST,
    RDL_PLANE_BLOCKS,
    RDL_PLANE_PANELS
} rdl_plane_kind;

/* A field of a block layout, and its first byte in the block. */
typedef struct rdl_placed_field {
    const struct rdl_block_field *field;
    int start;
} rdl_placed_field;

typedef struct rdl_plane {
    rdl_plane_kind kind;
    uint8_t *bytes;
    int bits; /* 0 if the plane is absent. */
    int64_t count;
    int64_t width, row_size; /* Codes and bytes from one padded row, or block, to the next. */
    uint8_t filler;          /* The code that completes the last byte of a high-first plane. */
    uint8_t cell_codes,
        flip; /* In panels: the codes of a cell, and what its bytes are XORed with. */
    /* In panels of blocks: the plane's codes in one, which are a power of two, the block's bytes,
     * the plane's first among them, and the lowest bit of a code that shares its byte. */
    struct {
        uint16_t codes, size, start, place;
    } block;
    bool borrowed;   /* It lies in the buffer of the codes. */
    int field_count; /* In blocks. Those with the lowest bits of codes come first. */
    rdl_placed_field fields[3];
} rdl_plane;

/* These leave `bytes` NULL. */
rdl_plane rdl_plane_packed(int bits, int64_t count, int64_t width);
rdl_plane rdl_plane_high_first(int64_t count, uint8_t filler);

/* The size of the buffer that the plane needs for itself. */
int64_t rdl_plane_size(const rdl_plane *plane);

/* Whether a thread may start writing at `index` while another writes up to it. */
bool rdl_plane_can_split(const rdl_plane *plane, int64_t index);

/* Whether the codes are stored as kernels take them. */
static inline bool rdl_plane_is_direct(const rdl_plane *plane) {
    return plane->kind == RDL_PLANE_PACKED && plane->bits == 8 * rdl_code_size(plane->bits);
}

/* Where the codes from `index` are, if the plane is direct; else NULL. */
static inline void *rdl_plane_direct(const rdl_plane *plane, int64_t index) {
    return rdl_plane_is_direct(plane) ? plane->bytes + index * rdl_code_size(plane->bits) : NULL;
}

/* A plane of blocks is written in whole ones. A thread writes in order, from a place where the
 * plane can be split; writing overwrites `buffer`. */
void rdl_plane_read(const rdl_wide_kernels *kernels, const rdl_plane *plane, int64_t index,
                    int64_t count, rdl_code_buffer *buffer);
void rdl_plane_write(const rdl_wide_kernels *kernels, const rdl_plane *plane, int64_t index,
                     int64_t count, rdl_code_buffer *buffer);

/* Fills `to` with the codes of `from`, starting at its code `first`. */
void rdl_plane_copy(const rdl_wide_kernels *kernels, const rdl_plane *from, int64_t first,
                    const rdl_plane *to);

#endif
