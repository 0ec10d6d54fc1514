#include "mirror.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver.h"

enum { CAPACITY = 40 << 20, GAP = 64 };

static _Alignas(64) char host[CAPACITY], fetched[CAPACITY];
static char *device, *scratch;
static size_t used;
static bool emulated;
static int ordinal;

static rdl_cuda_queue open_queue(void) {
    rdl_cuda_queue queue = {.call.device = ordinal};
    EXPECT_OK(rdl_cuda_open(&queue));
    return queue;
}

uint64_t mirror_start(const char *argument) {
    emulated = argument != NULL;
    if (rdl_cuda_device_count() == 0 && !emulated) {
        (void)rdl_cuda_prepare(0);
        printf("skipped: %s\n", rdl_last_error());
        exit(EXIT_SKIPPED);
    }
    ordinal = rdl_cuda_device_count() - 1;
    rdl_cuda_queue queue = open_queue();
    device = rdl_cuda_allocate(&queue, CAPACITY);
    scratch = rdl_cuda_allocate(&queue, CAPACITY);
    EXPECT_OK(rdl_cuda_close(&queue));
    return argument ? (uint64_t)argument[0] : 1;
}

bool mirror_is_emulated(void) { return emulated; }

void mirror_reset(void) { used = 0; }

void *mirror_take(size_t size, size_t misalignment) {
    const size_t start = used;
    used += (size + misalignment + GAP - 1) / GAP * GAP + 2 * (size_t)GAP;
    EXPECT(used <= CAPACITY);
    memset(host + start, 0x5A, used - start);
    return host + start + GAP + misalignment;
}

void *on_device(const void *place) { return place ? device + ((const char *)place - host) : NULL; }

rdl_tensor tensor_on_device(rdl_tensor tensor) {
    tensor.data = on_device(tensor.data);
    return tensor;
}

rdl_quantized quantized_on_device(rdl_quantized quantized) {
    rdl_buffer *buffer;
    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(&quantized, part)); part++)
        buffer->data = on_device(buffer->data);
    return quantized;
}

rdl_cuda_call mirror_send(size_t workspace) {
    EXPECT(workspace + GAP <= CAPACITY);
    rdl_cuda_queue queue = open_queue();
    if (emulated) memcpy(device, host, used);
    if (!emulated) rdl_cuda_send(&queue, device, host, used);
    rdl_cuda_fill(&queue, scratch, 0xC3, workspace + GAP);
    EXPECT_OK(rdl_cuda_close(&queue));
    /* The emulator refuses to wait on a stream that it does not know, as under capture. */
    return (rdl_cuda_call){
        sizeof(rdl_cuda_call), ordinal, emulated ? host : NULL, scratch, workspace, NULL};
}

void mirror_expect_same(void) {
    rdl_cuda_queue queue = open_queue();
    rdl_cuda_fetch(&queue, fetched, device, used);
    EXPECT_OK(rdl_cuda_close(&queue));
    if (memcmp(host, fetched, used) == 0) return;
    size_t i = 0;
    while (host[i] == fetched[i])
        i++;
    fprintf(stderr, "byte %zu of %zu is %02X, not %02X\n", i, used, (uint8_t)fetched[i],
            (uint8_t)host[i]);
    fail_at(__FILE__, __LINE__, "the device's memory equals the host's");
}
