#include "graph/ops/shared/layer.h"

#include <string.h>

#include "graph/run/elementwise.h"

/* Enough for any run of pixels, or any part of one window's row. */
static int64_t padding_size(const rdl_geometry *g) {
    return (g->input[1] + g->window[1]) * g->channels + RDL_PADDING;
}

static void take_arrays(rdl_arena *arena, rdl_layer *own) {
    rdl_arena_take(arena, 1, sizeof *own);
    own->offsets = rdl_arena_take(arena, own->channels + RDL_PADDING, sizeof *own->offsets);
    own->multipliers = rdl_arena_take(arena, own->channels + RDL_PADDING, sizeof *own->multipliers);
    own->padding = rdl_arena_take(arena, padding_size(&own->geometry), 1);
}

rdl_status rdl_layer_make(const rdl_scheduler *s, rdl_geometry geometry, int origin,
                          rdl_step *step) {
    const rdl_node *node = s->node;
    const int zero = rdl_unsigned_zero(step->inputs[0].grid);
    rdl_layer own = {geometry, node->channels, .origin = origin};
    rdl_arena sizes = {0};
    take_arrays(&sizes, &own);
    const rdl_status status = rdl_step_allocate(step, sizes.used);
    if (status != RDL_OK) return status;
    /* For the static analyser, which cannot see the allocation. */
    if (!step->parameters) __builtin_unreachable();
    take_arrays(&(rdl_arena){step->parameters, 0}, &own);
    *(rdl_layer *)step->parameters = own;
    step->weights = rdl_weight_panels_share(s->weights);
    for (int64_t c = 0; c < node->channels; c++) {
        own.offsets[c] =
            (uint32_t)(node->bias_codes[c] + (int64_t)(origin - zero) * s->weights->sums[c]);
        own.multipliers[c] = node->multipliers[c];
    }
    memset(own.padding, zero, (size_t)padding_size(&geometry));
    return RDL_OK;
}

rdl_requantizer rdl_layer_output(const rdl_step_task *task, int64_t pixel, int64_t rows,
                                 int64_t channel, int64_t channels) {
    const rdl_step *step = task->step;
    const rdl_layer *own = step->parameters;
    const int64_t offset = pixel * own->channels + channel;
    rdl_requantizer out = {rows,
                           channels,
                           own->offsets + channel,
                           own->multipliers + channel,
                           .target = task->output + offset,
                           .stride = own->channels,
                           .clamp = step->clamp};
    if (rdl_holds_floats(&step->output)) {
        out.floats = rdl_float_output(task) + offset;
    } else if (step->input_count == 2) {
        out.residual = task->inputs[1] + offset;
        out.residual_zero = rdl_unsigned_zero(step->inputs[1].grid);
        out.residual_multiplier = step->multipliers[1];
    }
    return out;
}

void rdl_layer_finish(const rdl_step_task *task, const rdl_requantizer *out) {
    for (int64_t row = 0; out->floats && row < out->rows; row++) {
        rdl_finish_floats(task, out->floats - rdl_float_output(task) + row * out->stride,
                          out->channels);
    }
}

void rdl_finish_floats(const rdl_step_task *task, int64_t offset, int64_t count) {
    float *restrict target = rdl_float_output(task) + offset;
    if (task->step->input_count == 2) {
        const float *residual = rdl_float_input(task, 1) + offset;
        for (int64_t i = 0; i < count; i++)
            target[i] += residual[i];
    }
    rdl_apply_function(task->step->function, target, count);
}
