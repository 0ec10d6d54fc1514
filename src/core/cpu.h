/* What the machine offers. */
#ifndef RDL_CORE_CPU_H
#define RDL_CORE_CPU_H

#include <stdbool.h>

#include "core/context.h"

/* Whether the backend is built in, and both the processor and the operating system support it. */
bool rdl_cpu_supports(rdl_backend backend);

/* What a supported backend can also use. */
rdl_features rdl_cpu_features(rdl_backend backend);

/* Whether it pays to compute around subnormals. On AMD's processors the detour is slower. */
bool rdl_cpu_is_slow_on_subnormals(void);

/* How many processors this process may run on, 1..RDL_MAX_THREADS. */
int rdl_cpu_count(void);

#endif
