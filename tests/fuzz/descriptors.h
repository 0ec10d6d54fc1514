/* Schemes, packed tensors and views that the input chooses. Most are valid. Whatever a descriptor
 * claims, its memory is a block of exactly that size. */
#ifndef RDL_TESTS_DESCRIPTORS_H
#define RDL_TESTS_DESCRIPTORS_H

#include "fuzz.h"

enum { TEXT_SIZE = 8192, MOST_VALUES = 1 << 17 };

/* A name and some keys. If `valid`, a key that the parser refuses is left out. */
void take_scheme_text(char text[TEXT_SIZE], bool valid);
rdl_scheme *take_scheme(void);

/* Sizes that mostly are small, and often are whole blocks. */
int64_t take_size(void);

/* Returns false if the tensor is valid, but too large to try. The buffers hold any bytes. */
bool take_packed(const rdl_scheme *scheme, int rank, const int64_t *shape, rdl_quantized *packed);

/* The same description, with blocks of its own that are UNTOUCHED. */
rdl_quantized packed_like(const rdl_quantized *packed);

typedef struct view {
    rdl_tensor tensor;
    uint8_t *memory;
    size_t size;
} view;

/* Of any dtype and strides, and UNTOUCHED. A shape that is invalid or too large is cut down. */
view take_view(int rank, const int64_t *shape);
view view_like(const view *other);

#endif
