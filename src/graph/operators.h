/* What the builder, the passes and the file format know of each operator. */
#ifndef RDL_GRAPH_OPERATORS_H
#define RDL_GRAPH_OPERATORS_H

#include <roundel/graph.h>

enum rdl_trait {
    RDL_WEIGHTED = 1 << 0, /* Has weights, and takes in a batch norm, a bias and a residual. */
    RDL_TAKES_FUNCTION = 1 << 1, /* A ReLU or ReLU6 after it can be fused. */
    RDL_MOVES = 1 << 2,          /* Moves codes, so it shares a grid with its inputs. */
    RDL_DROPS = 1 << 3,          /* Of those: may leave values out. */
    RDL_BOUNDED = 1 << 4,        /* Computes values that its input's grid spans. */
    RDL_KEEPS_SIGN = 1 << 5,     /* Is not negative unless an input or its factor is. */
    RDL_REGRIDS = 1 << 6,        /* Only puts its input on a grid. */
    RDL_NO_CODES = 1 << 7,       /* Is a float tensor even in a converted graph. */
    RDL_FLOAT_ONLY = 1 << 8,     /* Preparing replaces it. */
    RDL_MADE = 1 << 9            /* Only the library adds it. */
};

/* Groups of a node's fields. */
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

typedef struct rdl_operator_info {
    const char *name;
    int32_t least_inputs, most_inputs;
    unsigned traits, reads;
    rdl_activation_function function; /* The one that it is. */
} rdl_operator_info;

rdl_operator rdl_last_operator(void);

/* `op` must have a name. */
const rdl_operator_info *rdl_operator_info_of(rdl_operator op);

static inline bool rdl_is(const rdl_node *node, unsigned any_trait) {
    return (rdl_operator_info_of(node->op)->traits & any_trait) != 0;
}

/* A field of rdl_node that holds `count` numbers of `size` bytes. */
typedef struct rdl_attribute {
    unsigned group;
    size_t offset, size, count;
} rdl_attribute;

/* The first of the operator's attributes after `previous`, which starts as NULL; NULL at the end.
 * Files hold them in this order. */
const rdl_attribute *rdl_next_attribute(rdl_operator op, const rdl_attribute *previous);

#endif
