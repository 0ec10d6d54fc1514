/* rdl_transformer_layer_run: matmuls, with stages that work token by token between them. */
#include <stdlib.h>
#include <string.h>

#include "core/status.h"
#include "matmul/driver.h"
#include "transformer/call.h"

/* The MLP takes about this many tokens at once, so that its wide results stay in the cache. */
enum { MLP_TOKENS = 240, MOST_TOGETHER = 3 };

typedef struct layer_run layer_run;
typedef void token_stage(const layer_run *run, int64_t token);

/* Arrays with a row for each token. Those of the MLP begin with token `first`. */
struct layer_run {
    rdl_layer_call call;
    rdl_context *context;
    float *hidden, *normed, *queries, *keys, *values, *gates, *ups;
    float *cos, *sin, *norms[RDL_NORMS];
    char *staging;
    int64_t first, count; /* The tokens that stages and matmuls work on. */
    int64_t mlp_tokens;
    token_stage *stage;
    int workers;
};

static void stage_worker(void *argument, int worker) {
    const layer_run *run = argument;
    const int64_t last = rdl_share_start(run->count, 1, worker + 1, run->workers);
    for (int64_t i = rdl_share_start(run->count, 1, worker, run->workers); i < last; i++)
        run->stage(run, run->first + i);
}

static void for_each_token(layer_run *run, token_stage *stage) {
    const int worthwhile = rdl_workers_for(&run->call.executor, run->count * run->call.width, true);
    run->stage = stage;
    run->workers = (int)rdl_min(run->count, worthwhile);
    rdl_executor_run(&run->call.executor, run->workers, stage_worker, run);
}

/* Linear layers of one input. */
static rdl_status multiply(const layer_run *run, float *x, int count,
                           const rdl_linear *const *linears, float *const *outs) {
    const bool whole = run->count == run->call.batch * run->call.tokens;
    const int64_t batch = whole ? run->call.batch : 1, tokens = run->count / batch;
    const int64_t x_shape[] = {batch, tokens, linears[0]->weights->shape[1]};
    rdl_tensor input = {NULL, RDL_FLOAT32, 3, x_shape, NULL}, outputs[MOST_TOGETHER];
    input.data = x;
    int64_t shapes[MOST_TOGETHER][3];
    rdl_product products[MOST_TOGETHER];
    const rdl_product *listed[MOST_TOGETHER];
    for (int i = 0; i < count; i++) {
        memcpy(shapes[i], (int64_t[]){batch, tokens, linears[i]->weights->shape[0]},
               sizeof *shapes);
        outputs[i] = (rdl_tensor){outs[i], RDL_FLOAT32, 3, shapes[i], NULL};
        products[i] = (rdl_product){.struct_size = sizeof *products,
                                    .weights = linears[i]->weights,
                                    .x = &input,
                                    .activations = linears[i]->activations,
                                    .bias = linears[i]->bias,
                                    .out = &outputs[i]};
        listed[i] = &products[i];
    }
    return rdl_grouped_matmul(run->context, listed, (size_t)count);
}

static void normalize_for_attention(const layer_run *run, int64_t token) {
    const int64_t width = run->call.width;
    run->call.kernels->normalize(run->hidden + token * width, run->norms[RDL_ATTENTION_NORM], width,
                                 run->call.layer.attention_norm.epsilon,
                                 run->normed + token * width);
}

static void rotate_heads(const layer_run *run, int64_t token, float *x, int64_t heads, int norm,
                         float epsilon) {
    const rdl_layer_call *call = &run->call;
    const int64_t width = call->head_width;
    const float *cos = run->cos + token * width % call->cos.count;
    const float *sin = run->sin + token * width % call->sin.count;
    for (float *head = x + token * heads * width; heads > 0; heads--, head += width) {
        if (call->norms[norm].count)
            call->kernels->normalize(head, run->norms[norm], width, epsilon, head);
        call->kernels->rotate(head, cos, sin, width);
    }
}

static void rotate(const layer_run *run, int64_t token) {
    const rdl_layer_call *call = &run->call;
    rotate_heads(run, token, run->queries, call->heads, RDL_QUERY_NORM,
                 call->layer.query_norm.epsilon);
    rotate_heads(run, token, run->keys, call->key_heads, RDL_KEY_NORM,
                 call->layer.key_norm.epsilon);
}

static void extend_cache(const layer_run *run, int64_t token) {
    const rdl_layer_call *call = &run->call;
    const int64_t sequence = token / call->tokens,
                  place = call->step.position + token % call->tokens;
    for (int64_t head = 0; head < call->key_heads; head++) {
        const int64_t start = (token * call->key_heads + head) * call->head_width;
        rdl_store_floats(call, run->keys + start, call->head_width, call->keys.dtype,
                         rdl_cache_row(&call->keys, sequence, head, place));
        rdl_store_floats(call, run->values + start, call->head_width, call->values.dtype,
                         rdl_cache_row(&call->values, sequence, head, place));
    }
}

static void add_result(const layer_run *run, int64_t token) {
    const int64_t width = run->call.width;
    run->call.kernels->add(run->hidden + token * width, run->normed + token * width, width);
}

static void normalize_for_mlp(const layer_run *run, int64_t token) {
    const int64_t width = run->call.width;
    add_result(run, token);
    run->call.kernels->normalize(run->hidden + token * width, run->norms[RDL_MLP_NORM], width,
                                 run->call.layer.mlp_norm.epsilon, run->normed + token * width);
}

static void gate(const layer_run *run, int64_t token) {
    const int64_t start = (token - run->first) * run->call.mlp_width;
    run->call.kernels->gate(run->gates + start, run->ups + start, run->call.mlp_width);
}

static rdl_status run_attention(layer_run *run) {
    const rdl_transformer_layer *layer = &run->call.layer;
    for_each_token(run, normalize_for_attention);
    rdl_status status = multiply(run, run->normed, 3,
                                 (const rdl_linear *[]){&layer->query, &layer->key, &layer->value},
                                 (float *[]){run->queries, run->keys, run->values});
    if (status != RDL_OK) return status;
    for_each_token(run, rotate);
    for_each_token(run, extend_cache);
    status = rdl_attend(&run->call, run->queries);
    if (status != RDL_OK) return status;
    return multiply(run, run->queries, 1, (const rdl_linear *[]){&layer->output}, &run->normed);
}

static rdl_status run_mlp(layer_run *run) {
    const rdl_transformer_layer *layer = &run->call.layer;
    float *normed = run->normed + run->first * run->call.width;
    for_each_token(run, normalize_for_mlp);
    rdl_status status = multiply(run, normed, 2, (const rdl_linear *[]){&layer->gate, &layer->up},
                                 (float *[]){run->gates, run->ups});
    if (status != RDL_OK) return status;
    for_each_token(run, gate);
    status = multiply(run, run->gates, 1, (const rdl_linear *[]){&layer->down}, &normed);
    if (status == RDL_OK) for_each_token(run, add_result);
    return status;
}

/* Whether a token's quantized activations depend on no other token. */
static bool takes_tokens_apart(const rdl_linear *linear) {
    const rdl_scheme *scheme = linear->activations;
    if (!scheme || !rdl_scale_is_computed(scheme)) return true;
    const rdl_group_kind kind = scheme->group.kind;
    return (kind == RDL_GROUP_ROW || kind == RDL_GROUP_RUN) && !rdl_scheme_has_outer_level(scheme);
}

static int64_t mlp_tokens_of(const rdl_layer_call *call) {
    const int64_t all = call->batch * call->tokens;
    const bool apart = takes_tokens_apart(&call->layer.gate) &&
                       takes_tokens_apart(&call->layer.up) && takes_tokens_apart(&call->layer.down);
    const int64_t even = rdl_ceil_div(all, rdl_max(1, all / MLP_TOKENS));
    return apart ? rdl_min(all, rdl_round_up(even, RDL_TILE_ROWS)) : all;
}

static float *take_floats(rdl_arena *arena, int64_t rows, int64_t width) {
    float *floats = rdl_arena_take(arena, rows, width * (int64_t)sizeof(float));
    rdl_arena_take(arena, RDL_PADDING, sizeof(float));
    return floats;
}

static void take_memory(layer_run *run, rdl_arena *arena) {
    const rdl_layer_call *call = &run->call;
    const int64_t tokens = call->batch * call->tokens, head = call->head_width;
    run->hidden = take_floats(arena, tokens, call->width);
    run->normed = take_floats(arena, tokens, call->width);
    run->queries = take_floats(arena, tokens, call->heads * head);
    run->keys = take_floats(arena, tokens, call->key_heads * head);
    run->values = take_floats(arena, tokens, call->key_heads * head);
    run->gates = take_floats(arena, run->mlp_tokens, call->mlp_width);
    run->ups = take_floats(arena, run->mlp_tokens, call->mlp_width);
    run->cos = take_floats(arena, 1, call->cos.count);
    run->sin = take_floats(arena, 1, call->sin.count);
    for (int i = 0; i < RDL_NORMS; i++)
        run->norms[i] = take_floats(arena, 1, call->norms[i].count);
    run->staging = rdl_arena_take(arena, rdl_max(call->width, head), sizeof(float));
}

static void read_all(const layer_run *run, const rdl_view *view, float *out) {
    const int64_t step = view->dense ? view->count : rdl_shape_width(view->shape);
    for (int64_t i = 0; i < view->count; i += step)
        rdl_read_floats(run->call.matmul, view, i, step, run->staging, out + i);
}

static rdl_status run_layer(layer_run *run) {
    const rdl_layer_call *call = &run->call;
    const int64_t tokens = run->count = call->batch * call->tokens;
    read_all(run, &call->x, run->hidden);
    read_all(run, &call->cos, run->cos);
    read_all(run, &call->sin, run->sin);
    for (int i = 0; i < RDL_NORMS; i++)
        read_all(run, &call->norms[i], run->norms[i]);
    rdl_status status = run_attention(run);
    for (; status == RDL_OK && run->first < tokens; run->first += run->count) {
        run->count = rdl_min(run->mlp_tokens, tokens - run->first);
        status = run_mlp(run);
    }
    for (int64_t i = 0; status == RDL_OK && i < call->out.count; i += call->width) {
        char *target = rdl_view_target(&call->out, i, run->staging);
        rdl_store_floats(call, run->hidden + i, call->width, call->out.dtype, target);
        rdl_view_write(&call->out, i, i + call->width, target);
    }
    return status;
}

static rdl_status allocate_and_run(void *argument) {
    layer_run *run = argument;
    run->mlp_tokens = mlp_tokens_of(&run->call);
    rdl_arena arena = {0};
    take_memory(run, &arena);
    void *memory;
    rdl_status status = rdl_allocate(arena.used, 1, &memory);
    if (status != RDL_OK) return status;
    take_memory(run, &(rdl_arena){memory, 0});
    status = run_layer(run);
    free(memory);
    return status;
}

rdl_status rdl_transformer_layer_run(rdl_context *context, const rdl_transformer_layer *layer,
                                     const rdl_transformer_step *step) {
    /* Too large for a stack on which the first worker also runs. */
    layer_run *run = calloc(1, sizeof *run);
    if (!run) return RDL_FAIL(RDL_OUT_OF_MEMORY, "out of memory for a layer");
    run->context = context;
    rdl_status status = rdl_layer_call_open(layer, step, &run->call);
    if (status == RDL_OK) status = rdl_executor_get(context, &run->call.executor);
    if (status == RDL_OK && run->call.x.count > 0)
        status = rdl_layer_call_run(&run->call, allocate_and_run, run);
    free(run);
    return status;
}
