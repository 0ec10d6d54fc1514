/* The prepared layout, in which a matmul kernel reads the same columns of many rows as one vector.
 *
 * A matrix is cut into *panels* of RDL_PANEL_ROWS rows, and each row into *cells*. A panel holds
 * the first cell of each of its rows, then the second, and so on. A cell of scales or zero points
 * is one code. A cell of codes is four bytes: four 8-bit codes, or eight 4-bit ones with the first
 * four in the low halves. A signed integer there has half its range added, and the last panel is
 * filled up with copies of the last row. Most of GGUF's types have other panels: see
 * block_panels.h. */
#ifndef RDL_STORAGE_PANELS_H
#define RDL_STORAGE_PANELS_H

#include "storage/storage.h"

/* NULL if a tensor of this scheme and shape can be prepared; else what it would need. */
const char *rdl_panels_fault(const rdl_scheme *scheme, rdl_shape shape);

void rdl_panels_lay_out(const rdl_scheme *scheme, rdl_shape shape, rdl_plane planes[RDL_PARTS]);

/* Bytes that stay as they are, signed or not, in rows of whole cells. This leaves `bytes` NULL. */
rdl_plane rdl_panels_of_bytes(int64_t rows, int64_t width);

void rdl_panels_read(const rdl_plane *plane, int64_t index, int64_t count, uint8_t *codes);
void rdl_panels_write(const rdl_plane *plane, int64_t index, int64_t count, const uint8_t *codes);

#endif
