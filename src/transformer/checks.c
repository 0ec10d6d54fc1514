/* The arguments of a layer, all checked before its cache is written. */
#include <inttypes.h>

#include "core/status.h"
#include "storage/storage.h"
#include "transformer/call.h"

enum { KEYS, VALUES, OUT, OUTPUTS };

typedef struct checker {
    rdl_layer_call *call;
    rdl_extent outputs[OUTPUTS];
    rdl_status status; /* After a failure, each check does nothing. */
} checker;

#define SHAPE(...)                                                                                 \
    ((rdl_shape){sizeof(int64_t[]){__VA_ARGS__} / sizeof(int64_t), (int64_t[]){__VA_ARGS__}})

static void check_apart(checker *check, const char *name, rdl_extent extent) {
    static const char *const names[OUTPUTS] = {"keys", "values", "out"};
    for (int i = 0; check->status == RDL_OK && i < OUTPUTS; i++) {
        if (rdl_extents_overlap(extent, check->outputs[i]))
            check->status =
                RDL_INVALID("%s overlaps %s; they must not share memory", names[i], name);
    }
}

static void check_shape(checker *check, const char *name, rdl_shape shape, rdl_shape needed) {
    if (check->status == RDL_OK)
        check->status = rdl_shape_match(name, shape, "what the layer needs", needed);
}

static void open_tensor(checker *check, const char *name, const rdl_tensor *tensor, int rank,
                        bool is_output, rdl_view *view) {
    if (check->status == RDL_OK)
        check->status = (is_output ? rdl_view_output : rdl_view_input)(name, tensor, view);
    if (check->status != RDL_OK) return;
    if (view->dtype == RDL_FLOAT64) {
        check->status = RDL_INVALID("%s is float64, but a layer computes in float32", name);
    } else if (view->shape.rank != rank) {
        check->status = RDL_INVALID("%s has shape %s; it must have %d axes", name,
                                    rdl_shape_print(view->shape).text, rank);
    }
    check_apart(check, name, view->extent);
}

static void open_vector(checker *check, const char *name, const rdl_tensor *tensor, int64_t count,
                        rdl_view *view) {
    open_tensor(check, name, tensor, 1, false, view);
    check_shape(check, name, view->shape, SHAPE(count));
}

static void open_cache(checker *check, int which, const rdl_tensor *tensor, rdl_cache *cache) {
    const char *name = which == KEYS ? "keys" : "values";
    rdl_view view;
    open_tensor(check, name, tensor, 4, true, &view);
    if (check->status != RDL_OK) return;
    const int64_t *sizes = tensor->shape, row = sizes[3] * view.size;
    const int64_t dense[] = {sizes[1] * sizes[2] * row, sizes[2] * row, row, view.size};
    const int64_t *strides = tensor->strides && view.count > 0 ? tensor->strides : dense;
    if (strides[3] != view.size) {
        check->status = RDL_INVALID("%s has strides %s; its last axis must be dense", name,
                                    rdl_shape_print((rdl_shape){4, strides}).text);
    }
    *cache = (rdl_cache){view.data, view.dtype, strides[0], strides[1], strides[2]};
    check->outputs[which] = view.extent;
}

static void check_width(checker *check, const char *name, int64_t width) {
    if (check->status == RDL_OK && (width == 0 || width % RDL_SUM_LANES != 0)) {
        check->status = RDL_INVALID("%s is %" PRId64 " wide; it must be a positive multiple of %d",
                                    name, width, RDL_SUM_LANES);
    }
}

/* Returns its number of rows, which may be any if `rows` is 0. */
static int64_t check_linear(checker *check, const char *name, const rdl_linear *linear,
                            int64_t rows, int64_t columns) {
    rdl_storage storage;
    if (check->status == RDL_OK) check->status = rdl_storage_open(name, linear->weights, &storage);
    if (check->status != RDL_OK) return 0;
    if (rows == 0 && storage.shape.rank > 0) rows = storage.shape.sizes[0];
    check_shape(check, name, storage.shape, SHAPE(rows, columns));
    for (int part = 0; part < RDL_PARTS; part++)
        check_apart(check, name, storage.extents[part]);
    rdl_view bias;
    bias.shape = (rdl_shape){0};
    if (linear->bias) open_vector(check, "a bias", linear->bias, rows, &bias);
    if (check->status != RDL_OK || !linear->activations) return rows;
    rdl_quantized x = {sizeof x, linear->activations, .rank = 3,
                       .shape = (int64_t[]){check->call->batch, check->call->tokens, columns}};
    check->status = rdl_quantized_sizes(&x);
    if (linear->activations->cast.random_bits > 0) {
        check->status = RDL_INVALID("the activations of %s are %.200s, but a layer has no seed",
                                    name, linear->activations->text);
    }
    return rows;
}

static void open_outputs(checker *check) {
    rdl_layer_call *call = check->call;
    const rdl_transformer_step *step = &call->step;
    open_cache(check, KEYS, step->keys, &call->keys);
    open_cache(check, VALUES, step->values, &call->values);
    open_tensor(check, "out", step->out, 3, true, &call->out);
    check->outputs[OUT] = call->out.extent;
    open_tensor(check, "x", step->x, 3, false, &call->x);
    if (check->status != RDL_OK) return;
    call->batch = step->x->shape[0];
    call->tokens = step->x->shape[1];
    call->width = step->x->shape[2];
    call->key_heads = step->keys->shape[1];
    call->length = step->keys->shape[2];
    call->head_width = step->keys->shape[3];
    const rdl_shape cache = SHAPE(call->batch, call->key_heads, call->length, call->head_width);
    check_shape(check, "keys", (rdl_shape){4, step->keys->shape}, cache);
    check_shape(check, "values", (rdl_shape){4, step->values->shape}, cache);
    check_shape(check, "out", call->out.shape, call->x.shape);
    check_width(check, "x", call->width);
    check_width(check, "a head", call->head_width);
    if (check->status == RDL_OK &&
        (step->position < 0 || step->position > call->length - call->tokens)) {
        check->status = RDL_INVALID("%" PRId64 " tokens from position %" PRId64
                                    " do not fit a cache of length %" PRId64,
                                    call->tokens, step->position, call->length);
    }
}

static void open_angles(checker *check, const char *name, const rdl_tensor *tensor,
                        rdl_view *view) {
    const rdl_layer_call *call = check->call;
    open_tensor(check, name, tensor, 3, false, view);
    if (check->status != RDL_OK) return;
    check_shape(check, name, view->shape,
                SHAPE(tensor->shape[0] == 1 ? 1 : call->batch, call->tokens, call->head_width));
}

static void check_mask(checker *check) {
    const rdl_layer_call *call = check->call;
    const rdl_buffer mask = call->step.mask;
    const double each = (double)call->tokens * (double)call->length, size = (double)mask.size;
    if (check->status == RDL_OK && (mask.data || size > 0) &&
        (!mask.data || (size != each && size != each * (double)call->batch))) {
        check->status = RDL_INVALID("mask has %zu bytes; it must have data, and %" PRId64
                                    " by %" PRId64 " for each sequence or for all",
                                    mask.size, call->tokens, call->length);
    }
    check_apart(check, "mask", rdl_extent_of(mask.data, mask.size));
}

static void open_weights(checker *check) {
    rdl_layer_call *call = check->call;
    const rdl_transformer_layer *layer = &call->layer;
    const int64_t width = call->width, head = call->head_width;
    const int64_t queries = check_linear(check, "query", &layer->query, 0, width);
    if (check->status != RDL_OK) return;
    call->heads = queries / head;
    if (queries % head || !call->heads || !call->key_heads || call->heads % call->key_heads) {
        check->status =
            RDL_INVALID("query has %" PRId64 " rows; it must have whole heads of %" PRId64
                        " for each of %" PRId64 " key heads",
                        queries, head, call->key_heads);
        return;
    }
    check_linear(check, "key", &layer->key, call->key_heads * head, width);
    check_linear(check, "value", &layer->value, call->key_heads * head, width);
    check_linear(check, "output", &layer->output, width, queries);
    call->mlp_width = check_linear(check, "gate", &layer->gate, 0, width);
    check_width(check, "gate", call->mlp_width);
    check_linear(check, "up", &layer->up, call->mlp_width, width);
    check_linear(check, "down", &layer->down, width, call->mlp_width);
    rdl_view *norms = call->norms;
    open_vector(check, "attention_norm", layer->attention_norm.weight, width,
                &norms[RDL_ATTENTION_NORM]);
    open_vector(check, "mlp_norm", layer->mlp_norm.weight, width, &norms[RDL_MLP_NORM]);
    if (layer->query_norm.weight)
        open_vector(check, "query_norm", layer->query_norm.weight, head, &norms[RDL_QUERY_NORM]);
    if (layer->key_norm.weight)
        open_vector(check, "key_norm", layer->key_norm.weight, head, &norms[RDL_KEY_NORM]);
}

rdl_status rdl_layer_call_open(const rdl_transformer_layer *layer, const rdl_transformer_step *step,
                               rdl_layer_call *call) {
    if (!layer || !step) return RDL_INVALID("layer and step must not be NULL");
    checker check = {.call = call};
    check.status = rdl_read_struct("rdl_transformer_layer", layer, &call->layer, sizeof *layer);
    if (check.status == RDL_OK)
        check.status = rdl_read_struct("rdl_transformer_step", step, &call->step, sizeof *step);
    open_outputs(&check);
    open_angles(&check, "cos", call->step.cos, &call->cos);
    open_angles(&check, "sin", call->step.sin, &call->sin);
    check_mask(&check);
    open_weights(&check);
    return check.status;
}
