/* A stand-in for libcuda.so.1, with two devices whose memory is the host's. It is compiled against
 * NVIDIA's own header, so each function has the real name and signature. It refuses what the real
 * driver would, and a call that waits or allocates on a stream other than one that it made.
 *
 * $EMULATOR_FAIL names a function that is to fail. With $EMULATOR_WRONG, what is copied to the host
 * has a wrong bit. With $EMULATOR_UNSUITED, the kernels are for another GPU. */
#include <cstdlib>
#include <cuda.h>
#include <mutex>
#include <set>
#include <vector>

#include "device.hpp"

namespace {

constexpr int DEVICES = 2;
constexpr uint32_t FATBIN_MAGIC = 0xBA55ED50;

struct device {
    std::vector<emulated_kernel> kernels;
};

device devices[DEVICES];
bool initialized;
std::mutex lock;
std::set<CUstream> streams;
thread_local std::vector<CUcontext> contexts;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
const char *launch_fault = "the launch failed";

CUresult enter(const char *name, bool needs_context) {
    const char *failing = getenv("EMULATOR_FAIL");
    if (failing && strncmp(name, failing, strlen(failing)) == 0) return CUDA_ERROR_OUT_OF_MEMORY;
    if (!initialized) return CUDA_ERROR_NOT_INITIALIZED;
    return needs_context && contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS;
}

#define ENTER(needs_context)                                                                       \
    const std::lock_guard<std::mutex> held(lock);                                                  \
    if (const CUresult result = enter(__func__, needs_context)) return result

device &current() { return *reinterpret_cast<device *>(contexts.back()); }

} // namespace

#pragma GCC visibility push(default)

CUresult cuInit(unsigned flags) {
    initialized = flags == 0;
    return enter(__func__, false);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_LAUNCH_FAILED ? launch_fault : "the emulator refused";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(false);
    *count = DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *handle, int ordinal) {
    ENTER(false);
    *handle = ordinal;
    return ordinal >= 0 && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice /*handle*/) {
    ENTER(false);
    *value = 1; /* So that modest tensors make kernels loop. */
    return attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? CUDA_SUCCESS
                                                                 : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice handle) {
    ENTER(false);
    *context = reinterpret_cast<CUcontext>(&devices[handle]);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER(false);
    contexts.push_back(context);
    return context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER(true);
    *context = contexts.back();
    contexts.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER(true);
    if (getenv("EMULATOR_UNSUITED")) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (memcmp(image, &FATBIN_MAGIC, sizeof FATBIN_MAGIC) != 0) return CUDA_ERROR_INVALID_IMAGE;
    for (const emulated_kernel *kernel = emulated_kernels; kernel->name; kernel++)
        current().kernels.push_back(*kernel);
    *module = reinterpret_cast<CUmodule>(&current());
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER(true);
    for (emulated_kernel &kernel : reinterpret_cast<device *>(module)->kernels) {
        *function = reinterpret_cast<CUfunction>(&kernel);
        if (strcmp(kernel.name, name) == 0) return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream /*stream*/, void **arguments, void **extra) {
    ENTER(true);
    const auto *kernel = reinterpret_cast<const emulated_kernel *>(function);
    const std::vector<emulated_kernel> &own = current().kernels;
    if (kernel < own.data() || kernel >= own.data() + own.size()) return CUDA_ERROR_INVALID_HANDLE;
    if (grid_x == 0 || grid_x > INT32_MAX || grid_y * grid_z * block_y * block_z != 1 || shared ||
        extra)
        return CUDA_ERROR_INVALID_VALUE;
    const char *fault = run_grid(*kernel, grid_x, block_x, arguments[0]);
    if (fault) launch_fault = fault;
    return fault ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char byte, size_t size, CUstream /*stream*/) {
    ENTER(true);
    memset(reinterpret_cast<void *>(target), byte, size); // NOLINT(performance-no-int-to-ptr)
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *memory, size_t size) {
    ENTER(true);
    void *block = aligned_alloc(256, (size + 255) / 256 * 256);
    *memory = reinterpret_cast<CUdeviceptr>(memset(block, 0xA5, size));
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr memory) {
    ENTER(true);
    free(reinterpret_cast<void *>(memory)); // NOLINT(performance-no-int-to-ptr)
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream /*stream*/) {
    ENTER(true);
    memcpy(target, reinterpret_cast<void *>(source), size); // NOLINT(performance-no-int-to-ptr)
    if (size > 0 && getenv("EMULATOR_WRONG")) static_cast<char *>(target)[size - 1] ^= 1;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER(true);
    *stream = *streams.insert(reinterpret_cast<CUstream>(new char)).first;
    return flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* Any stream but the default one, or one made here, counts as being captured. */
CUresult cuStreamSynchronize(CUstream stream) {
    ENTER(true);
    return !stream || streams.count(stream) ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuStreamDestroy(CUstream stream) {
    ENTER(true);
    if (streams.erase(stream) == 0) return CUDA_ERROR_INVALID_HANDLE;
    delete reinterpret_cast<char *>(stream);
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER(false);
    if (*mode != CU_STREAM_CAPTURE_MODE_RELAXED && *mode != CU_STREAM_CAPTURE_MODE_GLOBAL)
        return CUDA_ERROR_INVALID_VALUE;
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

#pragma GCC visibility pop
