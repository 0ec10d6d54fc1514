/* The formulas of docs/reference/matmul.md in plain loops. Operands are read through rdl_unpack()
 * and rdl_dequantize(), which have tests of their own. */
#ifndef RDL_TESTS_MATMUL_REFERENCE_H
#define RDL_TESTS_MATMUL_REFERENCE_H

#include "support.h"

typedef struct plain_operand {
    int64_t rows, depth;
    float *values;
    /* For an integer operand, `q` and `s` of each value. */
    int32_t *integers;
    float *scales;
    bool by_rows, by_blocks; /* Each group is whole rows; or that, or a multiple of 32 in a row. */
    bool offset;             /* It has a zero point, or is uint8. */
    int64_t gguf_group; /* The length of a group, for weights under the formula of GGUF's blocks. */
    float *offsets;     /* Of each group; NULL if there are none. */
} plain_operand;

/* `quantized` is a matrix that is not empty. */
plain_operand read_operand(const rdl_quantized *quantized);
void free_operand(plain_operand *operand);

/* Of values [begin, end) of row i of `x` and row j of `w`. */
int64_t exact_sum(const plain_operand *x, int64_t i, const plain_operand *w, int64_t j,
                  int64_t begin, int64_t end);

/* The sum of a matmul with quantized activations. */
float ordered_sum(const plain_operand *x, int64_t i, const plain_operand *w, int64_t j);

/* Whether `sum` is one that a matmul with float activations may give. */
bool is_within_bound(float sum, const float *x, const float *w, int64_t depth);

float apply_function(rdl_activation_function function, float x);

#endif
