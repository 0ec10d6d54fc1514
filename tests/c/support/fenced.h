/* Memory that ends at a page which cannot be touched. */
#ifndef RDL_TESTS_FENCED_H
#define RDL_TESTS_FENCED_H

#include "packed.h"

/* `size` UNTOUCHED bytes that end `slack` bytes before the page, so an odd slack misaligns them. */
void *allocate_fenced(size_t size, size_t slack);

/* Like allocate_packed(), for a matrix. */
rdl_quantized fence_packed(const rdl_scheme *scheme, const int64_t shape[2], rdl_layout layout,
                           size_t slack);

/* Frees all of it, and fails if a byte just outside any allocation has changed. */
void free_fenced(void);

#endif
