/* The formulas of docs/reference/int8-formulas.md as plain loops. Of a converted graph's numbers
 * they read only grids, clamps, weight scales and the codes of weights and biases. */
#ifndef RDL_TESTS_GRAPH_REFERENCE_H
#define RDL_TESTS_GRAPH_REFERENCE_H

#include "support.h"

int64_t sample_size(const rdl_node *node);

/* The function of every table. */
float table_function(float x);

/* Fills codes[index], a sample in row-major order, from the earlier nodes' codes. `floats` is the
 * sample that a quantize node reads. */
void reference_codes(const rdl_node *nodes, int32_t index, const float *floats,
                     int16_t *const *codes);

#endif
