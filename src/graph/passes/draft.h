/* A graph while passes rewrite it: a list in which each edit takes constant time. */
#ifndef RDL_GRAPH_PASSES_DRAFT_H
#define RDL_GRAPH_PASSES_DRAFT_H

#include "graph/grid.h"
#include "graph/infer.h"

typedef struct rdl_item rdl_item;

struct rdl_item {
    rdl_node node; /* Its `inputs`, `fused` and `leader` are set only by rdl_draft_finish(). */
    rdl_item *previous, *next;
    rdl_item **inputs;
    int64_t readers;
    rdl_item *replacement; /* Of a removed item: what its readers read instead. */
    int32_t source;        /* Its node in the float graph, or -1 if a pass made it. */
    rdl_item *next_fused, *last_fused;
    float *weights, *bias, *weight_scales; /* The node's, once a pass has its own copies. */

    /* What its readers ask of its grid. */
    rdl_grid wanted;
    bool read_whole; /* A fake-quantize node sees all its values. */
    bool read_float; /* Some reader takes values that no fake-quantize node has clipped. */
    bool disputed;   /* They ask for more than one. */
    bool on_grid;    /* Its values are those of fake-quantize nodes, moved or clamped at most. */

    int32_t index;
    rdl_item *leader; /* The first item that shares its grid, or NULL if that is itself. */
};

typedef struct rdl_draft {
    rdl_item *first, *last;
    rdl_heap heap;
} rdl_draft;

/* Takes the inputs, and the nodes that an output depends on. The graph must outlive the draft,
 * which is freed with its heap, even after a failure. */
rdl_status rdl_draft_start(const rdl_graph *graph, rdl_draft *draft);

/* Appends the draft's nodes to an empty graph. */
rdl_status rdl_draft_finish(rdl_draft *draft, rdl_graph *graph);

/* Shows each item to `rule`, inputs first. The rule may edit that item and earlier ones. */
typedef rdl_status rdl_rule(rdl_draft *draft, rdl_item *item);
rdl_status rdl_draft_sweep(rdl_draft *draft, rdl_rule *rule);

/* Puts a new node between `reader` and one of its inputs, whose shape and origin it starts with.
 * NULL means no memory. */
rdl_item *rdl_draft_insert(rdl_draft *draft, rdl_item *reader, int input, rdl_operator op);

/* Removes an item with one input, which its readers read instead. */
void rdl_draft_bypass(rdl_draft *draft, rdl_item *item);

/* `producer`, which only `item` reads, takes over its work and its place. */
void rdl_draft_absorb(rdl_draft *draft, rdl_item *producer, rdl_item *item);

/* Whether this is a convolution or linear node whose bare sums have only one reader. */
bool rdl_item_can_absorb(const rdl_item *item);

#endif
