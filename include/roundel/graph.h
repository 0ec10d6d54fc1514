/* Networks that run in int8. A graph goes through three stages:
 *
 * 1. Build a *float* graph, node by node, with rdl_graph_add().
 * 2. rdl_graph_prepare() fuses its nodes and decides which tensors will be quantized.
 * 3. rdl_graph_convert() takes the range of each of those tensors and makes a *converted* graph,
 *    which can be saved, and run with roundel/runner.h.
 *
 * The operators and their formulas are in docs/reference/int8-formulas.md. */
#ifndef ROUNDEL_GRAPH_H
#define ROUNDEL_GRAPH_H

#include <roundel/matmul.h>
#include <roundel/observer.h>

#define RDL_GRAPH_MAX_RANK 6 /* With the batch. */
#define RDL_GRAPH_MAX_NODES 65536
#define RDL_GRAPH_MAX_INSTRUCTIONS 65536
#define RDL_GRAPH_MAX_SAMPLE 0x7FFFFFFF /* Values in one sample of a tensor, and in a weight. */

/* Nodes are numbered from 0, and each makes one tensor from earlier ones. Axis 0 of every tensor is
 * the batch, whose size is free and whose samples never mix. Axis 1 is the channels. */
typedef struct rdl_graph rdl_graph;

/* What a node computes. The numbers are stored in files. */
typedef enum rdl_operator {
    RDL_OP_INPUT = 0,
    RDL_OP_OUTPUT = 1,
    RDL_OP_CONVOLUTION = 2, /* 1-D or 2-D, by the input's rank, like the pools. */
    RDL_OP_LINEAR = 3,      /* Along the last axis. */
    RDL_OP_BATCH_NORM = 4,
    RDL_OP_BIAS = 5,     /* Adds a constant for each index of `axis`. */
    RDL_OP_ADD = 6,      /* Inputs have the same rank, and an axis of size 1 is broadcast. */
    RDL_OP_MULTIPLY = 7, /* Broadcasts like add. */
    RDL_OP_CONCAT = 8,
    RDL_OP_MAX_POOL = 9,
    RDL_OP_AVERAGE_POOL = 10,
    RDL_OP_GLOBAL_POOL = 11, /* The average over the axes after the channels, which become 1. */
    RDL_OP_RESHAPE = 12,
    RDL_OP_TRANSPOSE = 13,
    RDL_OP_SLICE = 14,
    RDL_OP_RESIZE = 15, /* Index i of an axis after the channels takes floor(i * old / new). */
    RDL_OP_SCALE = 16,  /* Multiplies by `factor`. */
    RDL_OP_RELU = 17,
    RDL_OP_RELU6 = 18,
    RDL_OP_TABLE = 19,         /* Any function of one value. On codes it is a lookup table. */
    RDL_OP_FAKE_QUANTIZE = 20, /* Rounds to `grid`, which training chose. */
    /* Only the library adds these. A prepared graph has them only where the grids of fake-quantize
     * nodes differ. */
    RDL_OP_QUANTIZE = 21,
    RDL_OP_DEQUANTIZE = 22,
    RDL_OP_REQUANTIZE = 23
} rdl_operator;

/* A tensor's quantization parameters: value = scale * (code - zero_point), with codes from `min` to
 * `max`. Codes are int8 if `min` is negative, and else uint8. */
typedef struct rdl_grid {
    float scale; /* 0 for a float tensor. */
    int32_t zero_point, min, max;
} rdl_grid;

/* Replaces each value x by f(x). Returns false to fail the conversion. */
typedef bool (*rdl_table_function)(void *user, float *values, size_t count);

/* The operations of a table's formula. ARGUMENT is the value that the table is applied to. */
typedef enum rdl_primitive {
    RDL_PRIMITIVE_ARGUMENT = 0,
    RDL_PRIMITIVE_CONSTANT = 1,
    /* Of two operands. */
    RDL_PRIMITIVE_ADD = 2,
    RDL_PRIMITIVE_SUBTRACT = 3,
    RDL_PRIMITIVE_MULTIPLY = 4,
    RDL_PRIMITIVE_DIVIDE = 5,
    RDL_PRIMITIVE_POWER = 6,
    RDL_PRIMITIVE_MIN = 7,
    RDL_PRIMITIVE_MAX = 8,
    RDL_PRIMITIVE_GREATER = 9, /* 1 or 0. */
    /* Of one. */
    RDL_PRIMITIVE_FLOOR = 10,
    RDL_PRIMITIVE_ROUND = 11,
    RDL_PRIMITIVE_SQRT = 12,
    RDL_PRIMITIVE_EXP = 13,
    RDL_PRIMITIVE_LOG = 14,
    RDL_PRIMITIVE_TANH = 15,
    RDL_PRIMITIVE_ERF = 16,
    RDL_PRIMITIVE_SOFTPLUS = 17,
    RDL_PRIMITIVE_SIN = 18,
    RDL_PRIMITIVE_COS = 19,
    RDL_PRIMITIVE_ATAN = 20
} rdl_primitive;

/* One float32 value of a formula. The last instruction's is the result. */
typedef struct rdl_instruction {
    rdl_primitive primitive;
    int32_t operands[2]; /* Earlier instructions; 0 where the primitive reads none. */
    float constant;
} rdl_instruction;

/* One operator with its inputs, attributes and parameters. A field that the operator does not read
 * is ignored by rdl_graph_add(), and is zero in rdl_graph_node(). */
typedef struct rdl_node {
    size_t struct_size;
    rdl_operator op;
    const char *name; /* UTF-8, or NULL. */
    int32_t input_count;
    const int32_t *inputs; /* A second input of a convolution or linear node is its residual. */
    /* Of the output, with 1 for the batch. Given for input, reshape and resize; else inferred. */
    int32_t rank;
    int64_t shape[RDL_GRAPH_MAX_RANK];

    /* Windows, by spatial axis; a 1-D one has only the first entries. The graph reports a stride,
     * dilation or `groups` of 0 as 1. */
    int64_t window[2], stride[2], dilation[2], pad_before[2], pad_after[2];
    bool count_padding;       /* An average's divisor counts the padding. */
    int64_t channels, groups; /* Convolution, and linear without groups: of the output. */

    int32_t axis;                      /* Bias, concat, slice */
    int64_t start, stop, step;         /* Slice: 0 <= start < stop <= size, and step >= 1. */
    int32_t order[RDL_GRAPH_MAX_RANK]; /* Transpose: the input's axis for each of the output's. */
    float factor;                      /* Scale */
    rdl_table_function evaluate;       /* Table. Both must last until the graph is converted. */
    void *user;

    /* Convolution: [channels, input channels / groups, window...]. Linear: [channels, last axis].
     * Batch norm: one a channel, like the next three. `bias` may be NULL but for RDL_OP_BIAS. */
    const float *weights, *bias, *mean, *variance;
    double epsilon;
    /* One for each channel. In a float graph, NULL or the scales that training chose; in a
     * converted graph, those of `weight_codes`. */
    const float *weight_scales;
    rdl_grid grid; /* Fake quantize, and every node of a converted graph that makes codes. */

    /* No value is negative, so its codes can be uint8. The caller may promise this for an input or
     * a table; for other nodes it is inferred. */
    bool non_negative;

    /* The rest is set by the library. */
    rdl_activation_function function; /* Fused into the node. */
    int32_t origin; /* The node of the float graph whose output this one's stands for. */
    /* The nodes of the float graph that this one does the work of, in order. */
    int32_t fused_count;
    const int32_t *fused;
    int32_t leader; /* The first node whose output shares this one's grid. */

    /* In a converted graph. */
    int32_t low, high; /* The clamp: the grid's range, narrowed by a ReLU or ReLU6. */
    const int8_t *weight_codes;
    const int32_t *bias_codes;
    const float *multipliers; /* One a channel. */
    /* From input codes to output codes. Add has one for each input. Multiply, scale, the ReLUs and
     * requantize use [0], and a residual uses [1]. */
    float input_multipliers[2];
    const uint8_t *table; /* 256 codes, by the input's code as a byte. */

    /* Given for a table in place of `evaluate`: a formula, which can also run on floats. */
    const rdl_instruction *instructions;
    int32_t instruction_count;
} rdl_node;

/* Makes an empty float graph. Any number of threads may read a graph while none adds to it. */
RDL_API rdl_status rdl_graph_create(rdl_graph **graph);

/* Frees a graph of any stage. NULL is ignored. */
RDL_API void rdl_graph_free(rdl_graph *graph);

/* Checks the node and appends a copy, arrays included, to a float graph. Unless `index` is NULL, it
 * gets the node's number. */
RDL_API rdl_status rdl_graph_add(rdl_graph *graph, const rdl_node *node, int32_t *index);

/* The number of nodes. */
RDL_API rdl_status rdl_graph_node_count(const rdl_graph *graph, int32_t *count);

/* Copies a node to `*node`, whose `struct_size` must be set. The graph owns what it points to.
 * A graph holds int8 weights in the order that its kernels read, so for `weight_codes` this call
 * makes a second copy, which lasts as long as the graph. The next two calls make none. */
RDL_API rdl_status rdl_graph_node(const rdl_graph *graph, int32_t index, rdl_node *node);

/* rdl_graph_node(), but `weight_codes` is NULL. A node that has `bias_codes` has those too. */
RDL_API rdl_status rdl_graph_outline(const rdl_graph *graph, int32_t index, rdl_node *node);

/* Writes a node's `weight_codes` to `codes`. `capacity` must reach their number. */
RDL_API rdl_status rdl_graph_weight_codes(const rdl_graph *graph, int32_t index, int8_t *codes,
                                          size_t capacity);

/* A static string such as "convolution"; NULL past the last operator. */
RDL_API const char *rdl_operator_name(rdl_operator op);

/* A static string such as "exp"; NULL past the last primitive. */
RDL_API const char *rdl_primitive_name(rdl_primitive primitive);

/* NULL means all zeros. */
typedef struct rdl_graph_options {
    size_t struct_size;
    /* Keep a fake-quantize node's int8 grid even on a tensor that cannot be negative. By default it
     * becomes a uint8 grid with the same largest value. */
    bool keep_grids;
} rdl_graph_options;

/* Makes a new graph from a float one, in which batch norms, biases, residuals and ReLUs are fused
 * and each node's output is to be quantized. It has every input, in order, and
 * the nodes that an output needs. Its structure does not depend on any weight or bias. */
RDL_API rdl_status rdl_graph_prepare(const rdl_graph *graph, const rdl_graph_options *options,
                                     rdl_graph **prepared);

/* Makes a new graph that runs on integers. `ranges` has the range of each node of `prepared`: NaN
 * where it is unknown, and ignored where the node has a grid. It may be NULL if fake-quantize nodes
 * gave every grid. */
RDL_API rdl_status rdl_graph_convert(const rdl_graph *prepared, const rdl_range *ranges,
                                     rdl_graph **converted);

/* How one node of a converted graph computes. */
typedef enum rdl_precision {
    RDL_PRECISION_INT8 = 0,
    /* A convolution or linear node multiplies codes, but adds its residual and gives its output in
     * floats. For any other node this is the same as the next. */
    RDL_PRECISION_FLOAT_OUTPUT = 1,
    RDL_PRECISION_FLOAT = 2 /* It reads and makes floats, and keeps any weights as floats. */
} rdl_precision;

/* NULL means all zeros. An array has an item for each node of the prepared graph. */
typedef struct rdl_conversion {
    size_t struct_size;
    /* NULL means int8 for all. Quantize and dequantize nodes are put where codes and floats meet. A
     * node that has a grid is still rounded to it. A float tensor needs a range only if it is read
     * as codes. */
    const rdl_precision *precisions;
    /* For bias correction: the mean of what a convolution or linear node's weights multiply, as
     * [input channels, window...]. Its bias then makes up for the mean error of rounding the
     * weights, unless they have trained scales. The array and any item may be NULL. */
    const float *const *input_means;
    /* Quantize asymmetric ranges with a zero point, as uint8, and not symmetrically as int8. */
    bool zero_points;
} rdl_conversion;

/* rdl_graph_convert() with mixed precision, bias correction or zero points. */
RDL_API rdl_status rdl_graph_convert_mixed(const rdl_graph *prepared, const rdl_range *ranges,
                                           const rdl_conversion *conversion, rdl_graph **converted);

/* Writes a converted graph to `bytes` and sets `*size`, which `capacity` must reach. If `bytes` is
 * NULL, it only sets `*size`. */
RDL_API rdl_status rdl_graph_save(const rdl_graph *converted, void *bytes, size_t capacity,
                                  size_t *size);

/* Makes a converted graph from what rdl_graph_save() wrote. It checks everything, so any bytes are
 * safe to load. */
RDL_API rdl_status rdl_graph_load(const void *bytes, size_t size, rdl_graph **converted);

#endif
