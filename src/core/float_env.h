/* Arithmetic runs with ties to even, subnormals honoured and traps off, whatever the caller set. */
#ifndef RDL_CORE_FLOAT_ENV_H
#define RDL_CORE_FLOAT_ENV_H

#include <stdbool.h>
#include <stdint.h>

#if defined(__x86_64__) || defined(__aarch64__)
typedef struct rdl_float_env {
    uint64_t control, status;
} rdl_float_env;
#else
#include <fenv.h>
typedef fenv_t rdl_float_env;
#endif

/* These cover compiled arithmetic only: strtod and printf may read other state. They are not
 * inline, so that the compiler keeps calls and memory accesses between them. */
void rdl_float_env_enter(rdl_float_env *saved);
void rdl_float_env_leave(const rdl_float_env *saved);

/* Between the two: whether this thread has computed on a subnormal since it last asked. It is only
 * a hint, and always false where the processor keeps no such flag or takes them in its stride. */
bool rdl_float_env_met_subnormal(void);

#endif
