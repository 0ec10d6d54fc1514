/* What an operator tells the builder, the passes, conversion, the file format and the runner. Each
 * has a file in ops/ that fills in an rdl_operator_info, and a row in ops/operators.c. Nothing else
 * calls into ops/. */
#ifndef RDL_GRAPH_OPERATOR_H
#define RDL_GRAPH_OPERATOR_H

#include "graph/graph.h"

enum rdl_trait {
    RDL_WEIGHTED = 1 << 0,       /* Has weights, and absorbs a batch norm, a bias and a residual. */
    RDL_ALONG_LAST = 1 << 1,     /* Of those: its channels are the last axis, and not axis 1. */
    RDL_TAKES_FUNCTION = 1 << 2, /* A ReLU or ReLU6 after it can be fused. */
    RDL_MOVES = 1 << 3,          /* Only picks and places codes, so it has its inputs' grid. */
    RDL_DROPS = 1 << 4,          /* Of those: may leave values out. */
    RDL_BOUNDED = 1 << 5,        /* Its results stay within the range of its input's grid. */
    RDL_KEEPS_SIGN = 1 << 6,     /* Is not negative unless an input or its factor is. */
    RDL_QUANTIZES = 1 << 7,      /* Only rounds its input to a grid. */
    RDL_NO_CODES = 1 << 8,       /* Is a float tensor even in a converted graph. */
    RDL_FLOAT_ONLY = 1 << 9,     /* Preparing replaces it, so it is never converted or run. */
    RDL_INTERNAL = 1 << 10       /* Only the library adds it. */
};

/* Groups of rdl_node's attributes. The builder copies those of the operator, and files hold them.
 */
enum rdl_reads {
    RDL_READS_SHAPE = 1 << 0,
    RDL_READS_WINDOW = 1 << 1,
    RDL_READS_DIVISOR = 1 << 2,
    RDL_READS_CHANNELS = 1 << 3,
    RDL_READS_AXIS = 1 << 4,
    RDL_READS_BOUNDS = 1 << 5,
    RDL_READS_ORDER = 1 << 6,
    RDL_READS_FACTOR = 1 << 7
};

/* A node's *parameters* are its arrays. Weights are [channels, depth]; the others, such as the
 * bias, have one value a channel. */
typedef struct rdl_parameter_shape {
    int64_t channels, depth;
} rdl_parameter_shape;

struct rdl_node_conversion; /* graph/converted.h */
struct rdl_stream;          /* graph/stream.h */
struct rdl_scheduler;       /* graph/run/schedule.h */

/* In each function, the node's inputs are in `graph`. Any but `schedule` may be NULL. */
typedef struct rdl_operator_info {
    const char *name;
    int32_t least_inputs, most_inputs;
    unsigned traits, reads;
    rdl_activation_function function; /* The one that it computes, if any. */

    /* Checks the attributes and sets the shape, which starts as the first input's unless the
     * operator reads one. `axis` has been checked, and the resulting shape will be. */
    rdl_status (*infer)(const rdl_graph *graph, rdl_node *node);

    rdl_parameter_shape (*parameter_shape)(const rdl_node *node, const rdl_node *input);

    /* Checks the parameters of a caller's node, and points `node` at them. */
    rdl_status (*take_parameters)(const rdl_graph *graph, const rdl_node *given, rdl_node *node);

    /* Replaces the parameters by those of a converted node, whose grid has been set. */
    rdl_status (*convert)(const struct rdl_node_conversion *conversion, rdl_node *node);

    /* Writes a converted node's parameters to a file, or reads them. */
    void (*transfer)(struct rdl_stream *stream, const rdl_graph *graph, rdl_node *node);

    /* After conversion or loading: checks all that running the node relies on, and works out its
     * multipliers. `heap` lasts until the node has been copied. */
    rdl_status (*complete)(const rdl_graph *graph, rdl_node *node, rdl_heap *heap);

    /* Adds the steps that run a converted node: on codes if it has a grid, and else on floats. */
    rdl_status (*schedule)(struct rdl_scheduler *scheduler);
} rdl_operator_info;

/* NULL if `op` is no operator. */
const rdl_operator_info *rdl_operator_info_of(rdl_operator op);

rdl_operator rdl_last_operator(void);

static inline bool rdl_is(const rdl_node *node, unsigned any_trait) {
    return (rdl_operator_info_of(node->op)->traits & any_trait) != 0;
}

/* The function that the node is, or that has been fused into it. */
static inline rdl_activation_function rdl_function_of(const rdl_node *node) {
    return node->function ? node->function : rdl_operator_info_of(node->op)->function;
}

/* Zeros if the node has no parameters. */
rdl_parameter_shape rdl_parameter_shape_of(const rdl_graph *graph, const rdl_node *node);

/* A field of rdl_node that holds `count` numbers of `size` bytes. */
typedef struct rdl_attribute {
    unsigned group;
    size_t offset, size, count;
} rdl_attribute;

/* The first of the operator's attributes after `previous`, which starts as NULL; NULL at the end.
 * Files hold them in this order. */
const rdl_attribute *rdl_next_attribute(rdl_operator op, const rdl_attribute *previous);

#endif
