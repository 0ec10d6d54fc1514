/* Copies between a strided matrix and dense rows. */
#ifndef RDL_TENSOR_STRIDED_COPY_H
#define RDL_TENSOR_STRIDED_COPY_H

#include <stdbool.h>
#include <stdint.h>

/* Sizes and strides are in bytes. The dense rows are `pitch` apart. */
typedef struct rdl_block {
    char *strided, *dense;
    int64_t rows, columns;
    int64_t row_stride, column_stride, pitch;
} rdl_block;

/* Values of `size` 2, 4 or 8 go to the strided side if `write`, and else come from it. */
void rdl_block_copy(const rdl_block *block, int64_t size, bool write);

#endif
