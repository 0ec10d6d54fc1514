/* Packed tensors on the heap, each buffer of its exact size so that a sanitizer sees overruns. */
#ifndef RDL_TESTS_PACKED_H
#define RDL_TESTS_PACKED_H

#include "support.h"

enum { UNTOUCHED = 0xa5 };

/* Has the shape of `x`, and every byte UNTOUCHED. */
rdl_quantized allocate_packed(const rdl_scheme *scheme, const rdl_tensor *x, rdl_layout layout);
void free_packed(rdl_quantized *packed);

bool same_packed(const rdl_quantized *a, const rdl_quantized *b);
bool is_untouched(const void *data, size_t size);
bool is_packed_untouched(const rdl_quantized *packed);

#endif
