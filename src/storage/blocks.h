/* Moving codes into and out of blocks, by the fields of their layout. */
#ifndef RDL_STORAGE_BLOCKS_H
#define RDL_STORAGE_BLOCKS_H

#include "storage/plane.h"

/* The planes of `count` values in blocks, by rdl_part. They share the buffer of the codes. */
void rdl_blocks_lay_out(const rdl_scheme *scheme, int64_t count, rdl_plane planes[RDL_PARTS]);

/* In writing, `index` and `count` are of whole blocks. */
void rdl_blocks_read(const rdl_plane *plane, int64_t index, int64_t count, uint8_t *codes);
void rdl_blocks_write(const rdl_plane *plane, int64_t index, int64_t count, const uint8_t *codes);

#endif
