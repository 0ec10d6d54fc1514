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

static rdl_extent open_cache(checker *check, const char *name, const rdl_tensor *tensor,
                             bool is_output, rdl_cache *cache) {
    rdl_view view;
    open_tensor(check, name, tensor, 4, is_output, &view);
    if (check->status != RDL_OK) return (rdl_extent){0};
    const int64_t *sizes = tensor->shape, row = sizes[3] * view.size;
    const int64_t dense[] = {sizes[1] * sizes[2] * row, sizes[2] * row, row, view.size};
    const int64_t *strides = tensor->strides && view.count > 0 ? tensor->strides : dense;
    if (strides[3] != view.size) {
        check->status = RDL_INVALID("%s has strides %s; its last axis must be dense", name,
                                    rdl_shape_print((rdl_shape){4, strides}).text);
    }
    *cache = (rdl_cache){view.data, view.dtype, strides[0], strides[1], strides[2]};
    return view.extent;
}

static void open_storage(checker *check, const char *name, const rdl_quantized *quantized,
                         rdl_storage *storage) {
    if (check->status == RDL_OK) check->status = rdl_storage_open(name, quantized, storage);
    for (int part = 0; check->status == RDL_OK && part < RDL_PARTS; part++)
        check_apart(check, name, storage->extents[part]);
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
    open_storage(check, name, linear->weights, &storage);
    if (check->status != RDL_OK) return 0;
    if (rows == 0 && storage.shape.rank > 0) rows = storage.shape.sizes[0];
    check_shape(check, name, storage.shape, SHAPE(rows, columns));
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

static void open_caches(checker *check, const rdl_tensor *keys, const rdl_tensor *values) {
    rdl_layer_call *call = check->call;
    check->outputs[KEYS] = open_cache(check, "keys", keys, true, &call->keys);
    check->outputs[VALUES] = open_cache(check, "values", values, true, &call->values);
    if (check->status != RDL_OK) return;
    call->batch = keys->shape[0];
    call->key_heads = keys->shape[1];
    call->length = keys->shape[2];
    call->head_width = keys->shape[3];
    check_shape(check, "values", (rdl_shape){4, values->shape}, (rdl_shape){4, keys->shape});
    check_width(check, "a head", call->head_width);
}

static void open_outputs(checker *check) {
    rdl_layer_call *call = check->call;
    const rdl_transformer_step *step = &call->step;
    open_caches(check, step->keys, step->values);
    open_tensor(check, "out", step->out, 3, true, &call->out);
    check->outputs[OUT] = call->out.extent;
    open_tensor(check, "x", step->x, 3, false, &call->x);
    if (check->status != RDL_OK) return;
    call->tokens = step->x->shape[1];
    call->width = step->x->shape[2];
    check_shape(check, "keys", (rdl_shape){4, step->keys->shape},
                SHAPE(step->x->shape[0], call->key_heads, call->length, call->head_width));
    check_shape(check, "out", call->out.shape, call->x.shape);
    check_width(check, "x", call->width);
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

static void open_head_rows(checker *check, const char *name, const rdl_tensor *tensor, int64_t rows,
                           rdl_cache *cache) {
    const rdl_layer_call *call = check->call;
    open_cache(check, name, tensor, false, cache);
    if (check->status != RDL_OK) return;
    check_shape(check, name, (rdl_shape){4, tensor->shape},
                SHAPE(call->batch, call->key_heads, rows, call->head_width));
}

static void open_packed(checker *check) {
    rdl_layer_call *call = check->call;
    if (check->status != RDL_OK || !call->step.packed) return;
    rdl_packed_tokens *packed = &call->packed;
    rdl_storage *keys = &packed->keys.decoder.storage, *values = &packed->values.decoder.storage;
    rdl_packed_cache given;
    check->status = rdl_read_struct("rdl_packed_cache", call->step.packed, &given, sizeof given);
    open_storage(check, "packed keys", given.keys, keys);
    open_storage(check, "packed values", given.values, values);
    if (check->status != RDL_OK) return;
    const int64_t blocks = keys->shape.rank > 0 ? keys->shape.sizes[0] : 0;
    check_shape(check, "packed keys", keys->shape,
                SHAPE(blocks, call->batch, call->key_heads, call->head_width, RDL_CACHE_BLOCK));
    check_shape(check, "packed values", values->shape,
                SHAPE(blocks, call->batch, call->key_heads, RDL_CACHE_BLOCK, call->head_width));
    open_head_rows(check, "key_means", given.key_means, blocks, &packed->key_means);
    open_head_rows(check, "key_scales", given.key_scales, 1, &packed->key_scales);
    open_head_rows(check, "sink_keys", given.sink_keys, 1, &packed->sink_keys);
    open_head_rows(check, "sink_values", given.sink_values, 1, &packed->sink_values);
    if (check->status == RDL_OK && (given.sinks.size != (size_t)call->batch * sizeof(int64_t) ||
                                    (call->batch > 0 && !given.sinks.data))) {
        check->status = RDL_INVALID("sinks has %zu bytes; it must have data, and an int64 for each "
                                    "of %" PRId64 " sequences",
                                    given.sinks.size, call->batch);
    }
    check_apart(check, "sinks", rdl_extent_of(given.sinks.data, given.sinks.size));
    packed->sinks = given.sinks.data;
    if (check->status == RDL_OK && keys->planes[RDL_PART_CODES].count > 0) packed->blocks = blocks;
}

static void check_mask(checker *check) {
    const rdl_layer_call *call = check->call;
    const rdl_buffer mask = call->step.mask;
    const double each = (double)call->tokens * (double)rdl_mask_width(call),
                 size = (double)mask.size;
    if (check->status == RDL_OK && (mask.data || size > 0) &&
        (!mask.data || (size != each && size != each * (double)call->batch))) {
        check->status = RDL_INVALID("mask has %zu bytes; it must have data, and %" PRId64
                                    " by %" PRId64 " for each sequence or for all",
                                    mask.size, call->tokens, rdl_mask_width(call));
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
    open_packed(&check);
    check_mask(&check);
    open_weights(&check);
    return check.status;
}

rdl_status rdl_decoding_call_open(const rdl_packed_cache *packed, const rdl_tensor *keys,
                                  const rdl_tensor *values, rdl_layer_call *call) {
    if (!packed) return RDL_INVALID("packed must not be NULL");
    checker check = {.call = call};
    call->step.packed = packed;
    open_caches(&check, keys, values);
    open_packed(&check);
    const int64_t tokens = call->packed.blocks * RDL_CACHE_BLOCK;
    if (check.status == RDL_OK && call->batch > 0 && call->key_heads > 0 &&
        call->length != tokens) {
        return RDL_INVALID("keys has %" PRId64 " tokens; it must have the %" PRId64
                           " that are packed",
                           call->length, tokens);
    }
    return check.status;
}
