/* Each buffer takes the first gap that holds it among those still in use. */
#include <stdlib.h>
#include <string.h>

#include "graph/run/schedule.h"

/* Only so many of the highest are searched, which keeps the time linear. */
enum { MOST_SEARCHED = 256 };

rdl_status rdl_memory_plan(rdl_schedule *schedule) {
    rdl_buffer_use *buffers = schedule->buffers;
    void *memory;
    const rdl_status status = rdl_allocate(schedule->buffer_count, sizeof(int32_t), &memory);
    if (status != RDL_OK) return status;
    int32_t *live = memory; /* In order of offset. */
    int32_t count = 0;
    for (int32_t next = 0; next < schedule->buffer_count; next++) {
        rdl_buffer_use *buffer = &buffers[next];
        int32_t slot = count > MOST_SEARCHED ? count - MOST_SEARCHED : 0, kept = slot;
        if (slot > 0)
            buffer->offset = buffers[live[slot - 1]].offset + buffers[live[slot - 1]].size;
        for (int32_t i = slot; i < count; i++) {
            if (buffers[live[i]].last_step >= buffer->first_step) live[kept++] = live[i];
        }
        /* Kernels read a little past a buffer, which must not be one that is being written. */
        buffer->size = rdl_round_up(buffer->size, 64) + RDL_PADDING;
        for (; slot < kept && buffer->offset + buffer->size > buffers[live[slot]].offset; slot++)
            buffer->offset = buffers[live[slot]].offset + buffers[live[slot]].size;
        memmove(live + slot + 1, live + slot, (size_t)(kept - slot) * sizeof *live);
        live[slot] = next;
        count = kept + 1;
        schedule->memory_size = rdl_max(schedule->memory_size, buffer->offset + buffer->size);
    }
    free(memory);
    return RDL_OK;
}
