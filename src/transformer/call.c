#include "transformer/call.h"

#include <string.h>

#include "core/float_env.h"

static rdl_status run_with_decoders(rdl_layer_call *call, rdl_call_work *work, void *argument) {
    rdl_packed_tokens *packed = &call->packed;
    const rdl_team team = {call->executor, rdl_kernels_for(call->executor.backend), .workers = 1};
    rdl_status status = rdl_packed_blocks_open(&team, &packed->keys);
    if (status == RDL_OK) {
        status = rdl_packed_blocks_open(&team, &packed->values);
        if (status == RDL_OK) status = work(argument);
        rdl_decoder_close(&packed->values.decoder);
    }
    rdl_decoder_close(&packed->keys.decoder);
    return status;
}

rdl_status rdl_layer_call_run(rdl_layer_call *call, rdl_call_work *work, void *argument) {
    call->matmul = rdl_matmul_kernels_for(call->executor.backend, call->executor.features);
    call->kernels = rdl_transformer_kernels_for(call->executor.backend);
    rdl_float_env saved;
    rdl_float_env_enter(&saved);
    const rdl_status status =
        call->packed.blocks > 0 ? run_with_decoders(call, work, argument) : work(argument);
    rdl_float_env_leave(&saved);
    return status;
}

int64_t rdl_sink_of(const rdl_packed_tokens *packed, int64_t sequence) {
    int64_t sink;
    memcpy(&sink, packed->sinks + (size_t)sequence * sizeof sink, sizeof sink);
    return sink;
}

void rdl_store_floats(const rdl_layer_call *call, const float *floats, int64_t count,
                      rdl_dtype dtype, char *target) {
    enum { PIECE = 256 };
    uint16_t narrow[PIECE];
    if (dtype == RDL_FLOAT32) memcpy(target, floats, (size_t)count * sizeof *floats);
    for (int64_t i = 0; dtype != RDL_FLOAT32 && i < count; i += PIECE) {
        call->matmul->narrow(floats + i, rdl_min(PIECE, count - i), dtype, narrow);
        memcpy(target + 2 * i, narrow, (size_t)rdl_min(PIECE, count - i) * sizeof *narrow);
    }
}
