/* The order of the passes. */
#include "core/float_env.h"
#include "core/status.h"
#include "graph/passes/passes.h"

/* In one sweep, since either may follow the other. */
static rdl_status fold_constants(rdl_draft *draft, rdl_item *item) {
    const rdl_status status = rdl_fold_batch_norm(draft, item);
    return status == RDL_OK ? rdl_fuse_bias(draft, item) : status;
}

static rdl_status run_passes(rdl_draft *draft, bool keep_grids) {
    rdl_status status = rdl_draft_sweep(draft, fold_constants);
    if (status == RDL_OK) status = rdl_draft_sweep(draft, rdl_fuse_residual);
    if (status == RDL_OK) status = rdl_draft_sweep(draft, rdl_infer_sign);
    if (status != RDL_OK) return status;
    rdl_gather_grids(draft);
    static rdl_rule *const rules[] = {rdl_squash, rdl_fuse_activation, rdl_propagate_grid,
                                      rdl_squash, rdl_infer_sign};
    for (size_t i = 0; status == RDL_OK && i < sizeof rules / sizeof *rules; i++)
        status = rdl_draft_sweep(draft, rules[i]);
    if (status != RDL_OK) return status;
    rdl_find_classes(draft);
    if (keep_grids) return RDL_OK;
    /* Two grids that differed only in sign may now be one. */
    status = rdl_draft_sweep(draft, rdl_make_unsigned);
    if (status == RDL_OK) status = rdl_draft_sweep(draft, rdl_squash);
    rdl_find_classes(draft);
    return status;
}

rdl_status rdl_graph_prepare(const rdl_graph *graph, const rdl_graph_options *options,
                             rdl_graph **prepared) {
    if (!prepared) return RDL_INVALID("prepared must not be NULL");
    rdl_graph_options own;
    rdl_graph *made = NULL;
    rdl_status status = rdl_graph_expect(graph, RDL_STAGE_FLOAT);
    if (status == RDL_OK) status = rdl_read_struct("options", options, &own, sizeof own);
    if (status == RDL_OK) status = rdl_graph_create(&made);
    if (status != RDL_OK) return status;
    made->stage = RDL_STAGE_PREPARED;
    rdl_float_env env;
    rdl_float_env_enter(&env);
    rdl_draft draft;
    status = rdl_draft_start(graph, &draft);
    if (status == RDL_OK) status = run_passes(&draft, own.keep_grids);
    if (status == RDL_OK) status = rdl_draft_finish(&draft, made);
    rdl_heap_free(&draft.heap);
    rdl_float_env_leave(&env);
    return rdl_graph_hand_over(status, made, prepared);
}
