/* The prepared layout of the schemes in kernels/matmul/blocks.h, which describes its bytes. All
 * their planes lie in the buffer of the codes. */
#ifndef RDL_STORAGE_BLOCK_PANELS_H
#define RDL_STORAGE_BLOCK_PANELS_H

#include "kernels/matmul/blocks.h"
#include "storage/plane.h"

/* Whether a matrix of this scheme whose rows have `width` values is prepared so. */
bool rdl_block_format_of(const rdl_scheme *scheme, int64_t width, rdl_block_format *format);

void rdl_block_panels_lay_out(rdl_block_shape shape, int64_t rows, int64_t width,
                              rdl_plane planes[RDL_PARTS]);

/* Moves `count` codes of a row. They and `column` are multiples of the plane's `cell_codes`. */
void rdl_block_panels_move(const rdl_plane *plane, int64_t row, int64_t column, int64_t count,
                           uint8_t *codes, bool write);

#endif
