#ifndef RDL_TESTS_CONVERTED_H
#define RDL_TESTS_CONVERTED_H

#include "fuzz.h"

/* Returns a block. */
uint8_t *save_graph(const rdl_graph *converted, size_t *size);

/* The graph must load from its own bytes, and unless it is large, the two must give the same
 * outputs on every backend. */
void check_converted(const rdl_graph *converted);

#endif
