/* The checks of round, quantize and dequantize that hold wherever they run. */
#ifndef RDL_QUANTIZE_ROUND_H
#define RDL_QUANTIZE_ROUND_H

#include "storage/storage.h"

/* Only the two sides that the call has are set. */
typedef struct rdl_round_call {
    const rdl_scheme *scheme;
    rdl_view x, out;
    rdl_storage storage;
    rdl_round_options options;
} rdl_round_call;

rdl_status rdl_check_round(const rdl_scheme *scheme, const rdl_tensor *x, const rdl_tensor *out,
                           const rdl_round_options *options, rdl_round_call *call);
rdl_status rdl_check_quantize(const rdl_tensor *x, const rdl_quantized *quantized,
                              const rdl_round_options *options, rdl_round_call *call);
rdl_status rdl_check_dequantize(const rdl_quantized *quantized, const rdl_tensor *out,
                                rdl_round_call *call);

/* The values that the scheme's storage has no code for. */
void rdl_scheme_refusals(const rdl_scheme *scheme, bool *nan, bool *infinity);

#endif
