/* GGUF's block formats, as data: which scheme a block holds, and where its bits lie. */
#ifndef RDL_FORMAT_BLOCK_LAYOUTS_H
#define RDL_FORMAT_BLOCK_LAYOUTS_H

#include <roundel/quantized.h>

#include "format/scheme.h"

enum { RDL_MOST_BLOCK_FIELDS = 10, RDL_MOST_BLOCK_VALUES = 256 };

/* Some bits of every code of one part. A field of 8 or 16 bits holds whole codes, in order.
 * Narrower ones fill `stride` bytes at a time: that many codes go to the lowest bits of those
 * bytes, as many again to the bits above, and so on until the bytes are full.
 *
 * A field with a `count` instead has a byte for each of that many codes, and shares those bytes
 * with its neighbours in the list. */
typedef struct rdl_block_field {
    rdl_part part;
    int bits;      /* 1, 2, 4, 8 or 16, unless it has a `count`; 0 after the last field. */
    int stride;    /* Unused with 8 or 16 bits. */
    int shift;     /* The lowest bit of the code that the field holds. */
    uint32_t flip; /* What those bits are XORed with. */
    int first, count;
    int place; /* With a `count`: its lowest bit in each byte. */
} rdl_block_field;

struct rdl_block_layout {
    const char *name; /* GGUF's, and that of the preset which says what a block holds. */
    int values;
    rdl_block_field fields[RDL_MOST_BLOCK_FIELDS]; /* In the order of their bytes. */
};

/* It ends with a row whose name is NULL. */
extern const rdl_block_layout rdl_block_layouts[];

/* The layout whose blocks hold what `scheme` stores, or NULL. */
const rdl_block_layout *rdl_block_layout_for(const rdl_scheme *scheme);

#endif
