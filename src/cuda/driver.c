/* The few types and functions of the driver API that are used are declared here, so that building
 * the host's side needs no CUDA header. Its handles are pointers, and its results an enum. */
#include "cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "core/status.h"
#include "tensor/shape.h"

typedef unsigned long long device_address;

enum { MOST_DEVICES = 64, BLOCKS_PER_PROCESSOR = 64 };
enum { ATTRIBUTE_MULTIPROCESSOR_COUNT = 16, STREAM_NON_BLOCKING = 1, CAPTURE_MODE_RELAXED = 2 };
enum {
    ERROR_INVALID_IMAGE = 200,
    ERROR_NO_BINARY_FOR_GPU = 209,
    ERROR_INVALID_PTX = 218,
    ERROR_UNSUPPORTED_PTX_VERSION = 222
};

static struct {
    int (*init)(unsigned flags);
    int (*error_string)(int result, const char **text);
    int (*device_count)(int *count);
    int (*device_get)(int *device, int ordinal);
    int (*device_attribute)(int *value, int attribute, int device);
    int (*context_retain)(void **context, int device);
    int (*context_push)(void *context);
    int (*context_pop)(void **context);
    int (*module_load)(void **module, const void *image);
    int (*module_function)(void **function, void *module, const char *name);
    int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                  unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                  void *stream, void **arguments, void **extra);
    int (*fill)(device_address target, unsigned char byte, size_t size, void *stream);
    int (*allocate)(device_address *memory, size_t size);
    int (*release)(device_address memory);
    int (*fetch)(void *target, device_address source, size_t size, void *stream);
    int (*stream_create)(void **stream, unsigned flags);
    int (*stream_wait)(void *stream);
    int (*stream_destroy)(void *stream);
    int (*exchange_capture_mode)(int *mode);
} driver;

/* In the order of that struct. */
static const char *const symbols[] = {"cuInit",
                                      "cuGetErrorString",
                                      "cuDeviceGetCount",
                                      "cuDeviceGet",
                                      "cuDeviceGetAttribute",
                                      "cuDevicePrimaryCtxRetain",
                                      "cuCtxPushCurrent_v2",
                                      "cuCtxPopCurrent_v2",
                                      "cuModuleLoadData",
                                      "cuModuleGetFunction",
                                      "cuLaunchKernel",
                                      "cuMemsetD8Async",
                                      "cuMemAlloc_v2",
                                      "cuMemFree_v2",
                                      "cuMemcpyDtoHAsync_v2",
                                      "cuStreamCreate",
                                      "cuStreamSynchronize",
                                      "cuStreamDestroy_v2",
                                      "cuThreadExchangeStreamCaptureMode"};
_Static_assert(sizeof symbols == sizeof driver, "each function has a name");

struct rdl_cuda_device {
    _Atomic bool ready;
    bool wrong; /* It failed the check of known answers. */
    void *context, *module, *kernels[RDL_KERNEL_COUNT];
    int processors;
};

static pthread_once_t driver_once = PTHREAD_ONCE_INIT;
static pthread_mutex_t preparing = PTHREAD_MUTEX_INITIALIZER;
static char driver_fault[256];
static int device_count;
static rdl_cuda_device devices[MOST_DEVICES];

static const char *error_text(int result) {
    const char *text = NULL;
    return driver.error_string(result, &text) == 0 && text ? text : "an unknown error";
}

static void load_driver(void) {
    void *library = rdl_cuda_fatbin() ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL) : NULL;
    if (!library) {
        snprintf(driver_fault, sizeof driver_fault, "%s",
                 rdl_cuda_fatbin()
                     ? "there is no NVIDIA driver (libcuda.so.1)"
                     : "Roundel was built without it; build it again with nvcc on the path");
        return;
    }
    void *functions[sizeof symbols / sizeof *symbols];
    for (size_t i = 0; i < sizeof symbols / sizeof *symbols; i++) {
        functions[i] = dlsym(library, symbols[i]);
        if (functions[i]) continue;
        snprintf(driver_fault, sizeof driver_fault, "the driver is too old: it has no %s",
                 symbols[i]);
        return;
    }
    memcpy(&driver, (const void *)functions, sizeof driver);
    int count = 0, result = driver.init(0);
    if (result == 0) result = driver.device_count(&count);
    if (result != 0) snprintf(driver_fault, sizeof driver_fault, "%s", error_text(result));
    device_count = (int)rdl_min(count, MOST_DEVICES);
}

int rdl_cuda_device_count(void) {
    pthread_once(&driver_once, load_driver);
    return device_count;
}

/* Keeps the queue's first failure, and returns whether there has been none. */
static bool record(rdl_cuda_queue *queue, const char *action, int result) {
    if (result != 0 && queue->status == RDL_OK) {
        const bool unsuited = result == ERROR_INVALID_IMAGE || result == ERROR_NO_BINARY_FOR_GPU ||
                              result == ERROR_INVALID_PTX ||
                              result == ERROR_UNSUPPORTED_PTX_VERSION;
        queue->status = RDL_FAIL(unsuited ? RDL_DEVICE_UNSUPPORTED : RDL_DEVICE_ERROR,
                                 "CUDA device %d could not %s: %s (error %d)", queue->call.device,
                                 action, error_text(result), result);
    }
    return queue->status == RDL_OK;
}

static void load_kernels(rdl_cuda_queue *queue, rdl_cuda_device *device) {
#define KERNEL_NAME(name, type) "rdl_kernel_" #name,
    static const char *const names[] = {RDL_CUDA_KERNELS(KERNEL_NAME)};
    void *module = device->module;
    if (!module && !record(queue,
                           "load the kernels, which need compute capability 7.5 "
                           "and a driver that supports their nvcc",
                           driver.module_load(&module, rdl_cuda_fatbin())))
        return;
    device->module = module;
    for (int i = 0; queue->status == RDL_OK && i < RDL_KERNEL_COUNT; i++) {
        record(queue, "find a kernel",
               driver.module_function(&device->kernels[i], module, names[i]));
    }
}

/* On a stream of its own, since the caller's may be under capture. */
static void load_and_check(rdl_cuda_queue *queue, rdl_cuda_device *device) {
    int mode = CAPTURE_MODE_RELAXED;
    if (!record(queue, "relax stream capture", driver.exchange_capture_mode(&mode))) return;
    load_kernels(queue, device);
    if (queue->status == RDL_OK &&
        record(queue, "make a stream",
               driver.stream_create(&queue->call.stream, STREAM_NON_BLOCKING))) {
        device->wrong = !rdl_cuda_check_answers(queue);
        record(queue, "end a stream", driver.stream_destroy(queue->call.stream));
    }
    record(queue, "restore stream capture", driver.exchange_capture_mode(&mode));
}

static rdl_status prepare_device(int ordinal, rdl_cuda_device *device) {
    rdl_cuda_queue queue = {.call.device = ordinal, .device = device};
    int handle = 0;
    void *context = device->context;
    if (!record(&queue, "be found", driver.device_get(&handle, ordinal)) ||
        !record(
            &queue, "be described",
            driver.device_attribute(&device->processors, ATTRIBUTE_MULTIPROCESSOR_COUNT, handle)) ||
        (!context && !record(&queue, "give its context", driver.context_retain(&context, handle))))
        return queue.status;
    device->context = context;
    if (!record(&queue, "be made current", driver.context_push(context))) return queue.status;
    load_and_check(&queue, device);
    return rdl_cuda_close(&queue);
}

rdl_status rdl_cuda_prepare(int ordinal) {
    const int count = rdl_cuda_device_count();
    if (driver_fault[0]) return RDL_FAIL(RDL_DEVICE_ERROR, "CUDA cannot be used: %s", driver_fault);
    if (ordinal < 0 || ordinal >= count)
        return RDL_INVALID("device is %d, but there are %d CUDA devices", ordinal, count);
    rdl_cuda_device *device = &devices[ordinal];
    if (device->ready) return RDL_OK;
    pthread_mutex_lock(&preparing);
    rdl_status status = device->ready || device->wrong ? RDL_OK : prepare_device(ordinal, device);
    if (device->wrong) {
        status = RDL_FAIL(
            RDL_DEVICE_ERROR,
            "CUDA device %d gave other bits than the processor for known inputs, so it is not used",
            ordinal);
    }
    device->ready = status == RDL_OK;
    pthread_mutex_unlock(&preparing);
    return status;
}

rdl_status rdl_cuda_open(rdl_cuda_queue *queue) {
    queue->status = rdl_cuda_prepare(queue->call.device);
    if (queue->status != RDL_OK) return queue->status;
    queue->device = &devices[queue->call.device];
    record(queue, "be made current", driver.context_push(queue->device->context));
    return queue->status;
}

rdl_status rdl_cuda_close(rdl_cuda_queue *queue) {
    void *context = NULL;
    record(queue, "be left", driver.context_pop(&context));
    return queue->status;
}

void rdl_cuda_launch(rdl_cuda_queue *queue, rdl_cuda_kernel kernel, int64_t blocks,
                     const void *job) {
    if (queue->status != RDL_OK || blocks == 0) return;
    const rdl_cuda_device *device = queue->device;
    const unsigned grid =
        (unsigned)rdl_min(blocks, (int64_t)device->processors * BLOCKS_PER_PROCESSOR);
    void *arguments[] = {(void *)job};
    record(queue, "launch a kernel",
           driver.launch(device->kernels[kernel], grid, 1, 1, RDL_CUDA_THREADS, 1, 1, 0,
                         queue->call.stream, arguments, NULL));
}

void rdl_cuda_fill(rdl_cuda_queue *queue, void *target, uint8_t byte, size_t size) {
    if (queue->status != RDL_OK || size == 0) return;
    record(queue, "fill memory", driver.fill((uintptr_t)target, byte, size, queue->call.stream));
}

void rdl_cuda_send(rdl_cuda_queue *queue, void *target, const void *source, size_t size) {
    rdl_cuda_upload job = {0};
    for (size_t done = 0; done < size; done += sizeof job.words) {
        const size_t part = size - done < sizeof job.words ? size - done : sizeof job.words;
        job.target = (uint32_t *)target + done / sizeof *job.words;
        job.count = (int64_t)(part / sizeof *job.words);
        memcpy(job.words, (const char *)source + done, part);
        rdl_cuda_launch(queue, RDL_KERNEL_upload, 1, &job);
    }
}

void *rdl_cuda_allocate(rdl_cuda_queue *queue, size_t size) {
    device_address memory = 0;
    if (queue->status != RDL_OK || !record(queue, "allocate", driver.allocate(&memory, size)))
        return NULL;
    return (void *)(uintptr_t)memory; /* NOLINT(performance-no-int-to-ptr) */
}

void rdl_cuda_fetch(rdl_cuda_queue *queue, void *target, const void *source, size_t size) {
    if (queue->status == RDL_OK &&
        record(queue, "copy to the host",
               driver.fetch(target, (uintptr_t)source, size, queue->call.stream))) {
        record(queue, "finish its work", driver.stream_wait(queue->call.stream));
    }
}

void rdl_cuda_release(rdl_cuda_queue *queue, void *memory) {
    if (memory) record(queue, "free memory", driver.release((uintptr_t)memory));
}
