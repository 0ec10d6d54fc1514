#include "graph/ops/shared/window.h"

#include <inttypes.h>

/* 255 times as many still fit in an int32. */
enum { MOST_TAPS = 1 << 23 };

rdl_status rdl_check_window_size(int64_t taps) {
    return rdl_check_within("the number of values in a window", taps, 1, MOST_TAPS);
}

static rdl_status infer_window_axis(rdl_node *node, int axis, bool is_pool) {
    if (node->stride[axis] == 0) node->stride[axis] = 1;
    if (node->dilation[axis] == 0) node->dilation[axis] = 1;
    const int64_t stride = node->stride[axis], dilation = node->dilation[axis];
    const int64_t before = node->pad_before[axis], size = node->shape[2 + axis];
    rdl_status status = rdl_check_within("window", node->window[axis], 1, INT32_MAX);
    if (status == RDL_OK) status = rdl_check_within("stride", stride, 1, INT32_MAX);
    if (status == RDL_OK) status = rdl_check_within("dilation", dilation, 1, INT32_MAX);
    if (status == RDL_OK) status = rdl_check_within("pad_before", before, 0, INT32_MAX);
    if (status == RDL_OK)
        status = rdl_check_within("pad_after", node->pad_after[axis], 0, INT32_MAX);
    if (status != RDL_OK) return status;
    const int64_t extent = (node->window[axis] - 1) * dilation + 1;
    const int64_t padded = before + size + node->pad_after[axis];
    if (extent > padded)
        return RDL_INVALID("the window spans %" PRId64 " on axis %d, but the padded input has only "
                           "%" PRId64,
                           extent, 2 + axis, padded);
    const int64_t steps = (padded - extent) / stride;
    node->shape[2 + axis] = steps + 1;
    /* Padding alone has no maximum and no average. */
    const bool may_miss =
        before >= extent || steps * stride - before >= size || (before > 0 && dilation > size);
    if (may_miss && is_pool)
        return RDL_INVALID("on axis %d a window could hold only padding, which a pool's may not",
                           2 + axis);
    return RDL_OK;
}

rdl_status rdl_infer_window(rdl_node *node, bool is_pool) {
    rdl_status status = rdl_check_within("the input's rank", node->rank, 3, 4);
    int64_t values = 1;
    for (int axis = 0; status == RDL_OK && axis < node->rank - 2; axis++) {
        const int64_t size = node->shape[2 + axis];
        const bool clipped = is_pool && size < node->window[axis];
        status = infer_window_axis(node, axis, is_pool);
        if (status == RDL_OK) values *= clipped ? size : node->window[axis];
    }
    if (status != RDL_OK) return status;
    if (node->rank == 3) {
        node->window[1] = node->stride[1] = node->dilation[1] = 0;
        node->pad_before[1] = node->pad_after[1] = 0;
    }
    return rdl_check_window_size(values);
}

rdl_geometry rdl_geometry_of_row(int64_t pixels, int64_t window, int64_t channels) {
    return (rdl_geometry){.input = {1, pixels},
                          .output = {1, pixels - window + 1},
                          .window = {1, window},
                          .stride = {1, 1},
                          .dilation = {1, 1},
                          .channels = channels};
}

rdl_geometry rdl_geometry_of(const rdl_node *node, const rdl_step *step) {
    const rdl_array *input = &step->inputs[0];
    rdl_geometry g = rdl_geometry_of_row(1, 1, input->sizes[1]);
    for (int given = 0, axis = 4 - input->rank; axis < 2; given++, axis++) {
        g.input[axis] = input->sizes[2 + given];
        g.output[axis] = step->output.sizes[2 + given];
        g.window[axis] = node->window[given];
        g.stride[axis] = node->stride[given];
        g.dilation[axis] = node->dilation[given];
        g.pad[axis] = node->pad_before[given];
    }
    return g;
}

rdl_pixel_run rdl_pixel_run_at(const rdl_geometry *g, int64_t pixel, int64_t end) {
    const int64_t row = pixel / g->output[1], sample = row / g->output[0];
    const int64_t position[2] = {row - sample * g->output[0], pixel - row * g->output[1]};
    rdl_pixel_run run = {.count = 1};
    int64_t start[2];
    for (int axis = 0; axis < 2; axis++) {
        const int64_t dilation = g->dilation[axis], window = g->window[axis];
        start[axis] = position[axis] * g->stride[axis] - g->pad[axis];
        const int64_t left = rdl_max(0, g->input[axis] - start[axis]);
        run.first[axis] =
            start[axis] >= 0 ? 0 : rdl_min(window, rdl_ceil_div(-start[axis], dilation));
        run.end[axis] = (window - 1) * dilation < left
                            ? window
                            : rdl_max(run.first[axis], rdl_ceil_div(left, dilation));
    }
    run.origin = ((sample * g->input[0] + start[0]) * g->input[1] + start[1]) * g->channels;
    if (run.first[1] == 0 && run.end[1] == g->window[1]) {
        const int64_t spare = g->input[1] - 1 - start[1] - (g->window[1] - 1) * g->dilation[1];
        run.count =
            rdl_min(rdl_min(1 + spare / g->stride[1], g->output[1] - position[1]), end - pixel);
    }
    return run;
}
