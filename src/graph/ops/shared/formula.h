/* A table's function as a list of instructions. docs/reference/int8-formulas.md has the primitives.
 */
#ifndef RDL_GRAPH_OPS_SHARED_FORMULA_H
#define RDL_GRAPH_OPS_SHARED_FORMULA_H

#include <roundel/graph.h>

/* So many values are evaluated at once. Each instruction needs as many floats of workspace. */
enum { RDL_FORMULA_LANES = 64 };

rdl_status rdl_formula_check(const rdl_instruction *instructions, int32_t count);

/* `results` may be `arguments`. */
void rdl_formula_evaluate(const rdl_instruction *instructions, int32_t count,
                          const float *arguments, int64_t length, float *workspace, float *results);

#endif
