#include "graph/weight_panels.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/matmul/matmul.h"
#include "storage/panels.h"
#include "tensor/arena.h"
#include "tensor/team.h"

/* Between one row of the plane and a channel's codes, which are by input channel and then by tap.
 */
static void move_channel(const rdl_weight_panels *own, const rdl_plane *plane, int64_t row,
                         uint8_t *codes, bool write) {
    const int64_t taps = own->taps, inputs = own->inputs, first = row * own->width;
    if (taps == 1 || inputs == 1) {
        if (write) rdl_panels_write(plane, first, taps * inputs, codes);
        if (!write) rdl_panels_read(plane, first, taps * inputs, codes);
        return;
    }
    uint8_t some[RDL_SPAN];
    for (int64_t tap = 0; tap < taps; tap++) {
        for (int64_t input = 0; input < inputs; input += RDL_SPAN) {
            const int64_t count = rdl_min(RDL_SPAN, inputs - input);
            uint8_t *strided = codes + input * taps + tap;
            for (int64_t i = 0; write && i < count; i++)
                some[i] = strided[i * taps];
            if (write) rdl_panels_write(plane, first + tap * inputs + input, count, some);
            if (!write) rdl_panels_read(plane, first + tap * inputs + input, count, some);
            for (int64_t i = 0; !write && i < count; i++)
                strided[i * taps] = some[i];
        }
    }
}

static void move_codes(const rdl_weight_panels *own, uint8_t *codes, bool write) {
    rdl_plane plane = rdl_panels_of_bytes(own->rows, own->width);
    for (int64_t group = 0; group < own->groups; group++) {
        plane.bytes = own->bytes + group * own->group_size;
        for (int64_t row = 0; row < own->rows; row++, codes += own->taps * own->inputs)
            move_channel(own, &plane, row, codes, write);
    }
}

static void take_arrays(rdl_arena *arena, rdl_weight_panels *own) {
    rdl_arena_take(arena, 1, sizeof *own);
    own->sums = rdl_arena_take(arena, own->groups * own->rows, sizeof *own->sums);
    own->bytes = rdl_arena_take(arena, own->groups, own->group_size);
}

rdl_status rdl_weight_panels_make(const rdl_node *node, int64_t depth, rdl_weight_panels **panels) {
    const int64_t taps = rdl_max(1, node->window[0]) * rdl_max(1, node->window[1]);
    const bool depthwise = node->groups > 1 && node->groups == node->channels && depth == taps;
    const int64_t groups = depthwise ? 1 : node->groups;
    rdl_weight_panels own = {1,
                             depthwise,
                             groups,
                             node->channels / groups,
                             taps,
                             depth / taps,
                             .width = rdl_round_up(depth, RDL_PATCH_STEP)};
    own.group_size = rdl_round_up(own.rows, RDL_PANEL_ROWS) * own.width;
    rdl_arena sizes = {0};
    take_arrays(&sizes, &own);
    void *memory;
    const rdl_status status = rdl_allocate(sizes.used, 1, &memory);
    if (status != RDL_OK) return status;
    take_arrays(&(rdl_arena){memset(memory, 0, (size_t)sizes.used), 0}, &own);
    move_codes(&own, (uint8_t *)node->weight_codes, true);
    for (int64_t channel = 0; channel < node->channels; channel++) {
        int32_t sum = 0;
        for (int64_t i = 0; i < depth; i++)
            sum += node->weight_codes[channel * depth + i];
        own.sums[channel] = sum;
    }
    *panels = memory;
    **panels = own;
    return RDL_OK;
}

rdl_weight_panels *rdl_weight_panels_share(rdl_weight_panels *panels) {
    atomic_fetch_add(&panels->shares, 1);
    return panels;
}

void rdl_weight_panels_release(rdl_weight_panels *panels) {
    if (panels && atomic_fetch_sub(&panels->shares, 1) == 1) free(panels);
}

void rdl_weight_panels_read(const rdl_weight_panels *panels, int8_t *codes) {
    move_codes(panels, (uint8_t *)codes, false);
}
