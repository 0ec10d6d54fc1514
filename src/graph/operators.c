#include "graph/operators.h"

#define MOVER (RDL_MOVES | RDL_KEEPS_SIGN)
#define WITHIN (RDL_BOUNDED | RDL_KEEPS_SIGN)
#define FILTER (RDL_WEIGHTED | RDL_TAKES_FUNCTION)
#define REGRID (RDL_REGRIDS | RDL_KEEPS_SIGN)
#define ROW(name_, least, most, ...)                                                               \
    { .name = (name_), .least_inputs = (least), .most_inputs = (most), .traits = __VA_ARGS__ }

static const rdl_operator_info operators[] = {
    [RDL_OP_INPUT] = ROW("input", 0, 0, RDL_NO_CODES, RDL_READS_SHAPE),
    [RDL_OP_OUTPUT] = ROW("output", 1, 1, RDL_NO_CODES | RDL_KEEPS_SIGN),
    [RDL_OP_CONVOLUTION] = ROW("convolution", 1, 2, FILTER, RDL_READS_WINDOW | RDL_READS_CHANNELS),
    [RDL_OP_LINEAR] = ROW("linear", 1, 2, FILTER, RDL_READS_CHANNELS),
    [RDL_OP_BATCH_NORM] = ROW("batch_norm", 1, 1, RDL_FLOAT_ONLY),
    [RDL_OP_BIAS] = ROW("bias", 1, 1, RDL_FLOAT_ONLY, RDL_READS_AXIS),
    [RDL_OP_ADD] = ROW("add", 2, 2, RDL_TAKES_FUNCTION | RDL_KEEPS_SIGN),
    [RDL_OP_MULTIPLY] = ROW("multiply", 2, 2, RDL_TAKES_FUNCTION | RDL_KEEPS_SIGN),
    [RDL_OP_CONCAT] = ROW("concat", 1, RDL_GRAPH_MAX_NODES, MOVER, RDL_READS_AXIS),
    [RDL_OP_MAX_POOL] = ROW("max_pool", 1, 1, MOVER | RDL_DROPS, RDL_READS_WINDOW),
    [RDL_OP_AVERAGE_POOL] = ROW("average_pool", 1, 1, WITHIN, RDL_READS_WINDOW | RDL_READS_DIVISOR),
    [RDL_OP_GLOBAL_POOL] = ROW("global_pool", 1, 1, WITHIN),
    [RDL_OP_RESHAPE] = ROW("reshape", 1, 1, MOVER, RDL_READS_SHAPE),
    [RDL_OP_TRANSPOSE] = ROW("transpose", 1, 1, MOVER, RDL_READS_ORDER),
    [RDL_OP_SLICE] = ROW("slice", 1, 1, MOVER | RDL_DROPS, RDL_READS_AXIS | RDL_READS_BOUNDS),
    [RDL_OP_RESIZE] = ROW("resize", 1, 1, MOVER | RDL_DROPS, RDL_READS_SHAPE),
    [RDL_OP_SCALE] = ROW("scale", 1, 1, RDL_KEEPS_SIGN, RDL_READS_FACTOR),
    [RDL_OP_RELU] = ROW("relu", 1, 1, WITHIN, .function = RDL_FUNCTION_RELU),
    [RDL_OP_RELU6] = ROW("relu6", 1, 1, WITHIN, .function = RDL_FUNCTION_RELU6),
    [RDL_OP_TABLE] = ROW("table", 1, 1, 0),
    [RDL_OP_FAKE_QUANTIZE] = ROW("fake_quantize", 1, 1, REGRID | RDL_FLOAT_ONLY),
    [RDL_OP_QUANTIZE] = ROW("quantize", 1, 1, REGRID | RDL_MADE),
    [RDL_OP_DEQUANTIZE] = ROW("dequantize", 1, 1, RDL_NO_CODES | RDL_KEEPS_SIGN | RDL_MADE),
    [RDL_OP_REQUANTIZE] = ROW("requantize", 1, 1, REGRID | RDL_MADE),
};

#define FIELD(group, field, type, count)                                                           \
    { RDL_READS_##group, offsetof(rdl_node, field), sizeof(type), count }

static const rdl_attribute attributes[] = {
    FIELD(SHAPE, rank, int32_t, 1),
    FIELD(SHAPE, shape, int64_t, RDL_GRAPH_MAX_RANK),
    FIELD(WINDOW, window, int64_t, 2),
    FIELD(WINDOW, stride, int64_t, 2),
    FIELD(WINDOW, dilation, int64_t, 2),
    FIELD(WINDOW, pad_before, int64_t, 2),
    FIELD(WINDOW, pad_after, int64_t, 2),
    FIELD(DIVISOR, count_padding, bool, 1),
    FIELD(CHANNELS, channels, int64_t, 1),
    FIELD(CHANNELS, groups, int64_t, 1),
    FIELD(AXIS, axis, int32_t, 1),
    FIELD(BOUNDS, start, int64_t, 1),
    FIELD(BOUNDS, stop, int64_t, 1),
    FIELD(BOUNDS, step, int64_t, 1),
    FIELD(ORDER, order, int32_t, RDL_GRAPH_MAX_RANK),
    FIELD(FACTOR, factor, float, 1),
    {0},
};

const rdl_operator_info *rdl_operator_info_of(rdl_operator op) { return &operators[op]; }

rdl_operator rdl_last_operator(void) { return sizeof operators / sizeof *operators - 1; }

const char *rdl_operator_name(rdl_operator op) {
    return (unsigned)op <= rdl_last_operator() ? operators[op].name : NULL;
}

const rdl_attribute *rdl_next_attribute(rdl_operator op, const rdl_attribute *previous) {
    for (const rdl_attribute *next = previous ? previous + 1 : attributes; next->group; next++) {
        if (next->group & operators[op].reads) return next;
    }
    return NULL;
}
