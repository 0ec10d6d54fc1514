/* The table of operators. */
#include "graph/operator.h"

#define OPERATORS(ROW)                                                                             \
    ROW(RDL_OP_INPUT, rdl_op_input)                                                                \
    ROW(RDL_OP_OUTPUT, rdl_op_output)                                                              \
    ROW(RDL_OP_CONVOLUTION, rdl_op_convolution)                                                    \
    ROW(RDL_OP_LINEAR, rdl_op_linear)                                                              \
    ROW(RDL_OP_BATCH_NORM, rdl_op_batch_norm)                                                      \
    ROW(RDL_OP_BIAS, rdl_op_bias)                                                                  \
    ROW(RDL_OP_ADD, rdl_op_add)                                                                    \
    ROW(RDL_OP_MULTIPLY, rdl_op_multiply)                                                          \
    ROW(RDL_OP_CONCAT, rdl_op_concat)                                                              \
    ROW(RDL_OP_MAX_POOL, rdl_op_max_pool)                                                          \
    ROW(RDL_OP_AVERAGE_POOL, rdl_op_average_pool)                                                  \
    ROW(RDL_OP_GLOBAL_POOL, rdl_op_global_pool)                                                    \
    ROW(RDL_OP_RESHAPE, rdl_op_reshape)                                                            \
    ROW(RDL_OP_TRANSPOSE, rdl_op_transpose)                                                        \
    ROW(RDL_OP_SLICE, rdl_op_slice)                                                                \
    ROW(RDL_OP_RESIZE, rdl_op_resize)                                                              \
    ROW(RDL_OP_SCALE, rdl_op_scale)                                                                \
    ROW(RDL_OP_RELU, rdl_op_relu)                                                                  \
    ROW(RDL_OP_RELU6, rdl_op_relu6)                                                                \
    ROW(RDL_OP_TABLE, rdl_op_table)                                                                \
    ROW(RDL_OP_FAKE_QUANTIZE, rdl_op_fake_quantize)                                                \
    ROW(RDL_OP_QUANTIZE, rdl_op_quantize)                                                          \
    ROW(RDL_OP_DEQUANTIZE, rdl_op_dequantize)                                                      \
    ROW(RDL_OP_REQUANTIZE, rdl_op_requantize)

#define DECLARE(op, info) extern const rdl_operator_info info;
#define CASE(op, info)                                                                             \
    case op:                                                                                       \
        return &(info);
#define NUMBER(op, info) ROW_##op,

OPERATORS(DECLARE)

enum { OPERATORS(NUMBER) ROWS };

/* As a switch, so that the compiler names an operator that has no row. */
const rdl_operator_info *rdl_operator_info_of(rdl_operator op) {
    switch (op) { OPERATORS(CASE) }
    return NULL;
}

rdl_operator rdl_last_operator(void) { return (rdl_operator)(ROWS - 1); }
