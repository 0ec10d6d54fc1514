/* Checks that every call on a device makes. */
#ifndef RDL_CUDA_CALLS_H
#define RDL_CUDA_CALLS_H

#include <roundel/cuda.h>

#include "quantize/round.h"

rdl_status rdl_cuda_check_tensor(const char *name, const rdl_view *view);

/* `needed` is the size of workspace that the call takes. */
rdl_status rdl_cuda_read_call(const rdl_cuda_call *given, size_t needed, rdl_cuda_call *call);

#endif
