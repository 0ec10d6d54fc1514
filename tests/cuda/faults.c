/* On the emulator: a driver that fails, a host without memory, and a device that computes wrongly.
 * Each case is a process of its own, since a device is prepared once. */
#define _POSIX_C_SOURCE 200809L

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "scarce.h"

static const char *failing;

static void *driver_function(const char *name) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW),
         *function = library ? dlsym(library, name) : NULL;
    EXPECT(function);
    return function;
}

/* The caller's own state, which a call must leave as it was: one context, and strict capture. */
static void *push_own_context(void) {
    int (*retain)(void **, int), (*push)(void *);
    *(void **)&retain = driver_function("cuDevicePrimaryCtxRetain");
    *(void **)&push = driver_function("cuCtxPushCurrent_v2");
    void *context = NULL;
    EXPECT(rdl_cuda_device_count() == 2 && retain(&context, 1) == 0 && push(context) == 0);
    return context;
}

static void expect_own_state(void *context) {
    int (*pop)(void **), (*exchange)(int *), mode = 0;
    *(void **)&pop = driver_function("cuCtxPopCurrent_v2");
    *(void **)&exchange = driver_function("cuThreadExchangeStreamCaptureMode");
    void *top = NULL;
    EXPECT(pop(&top) == 0 && top == context && pop(&top) != 0);
    EXPECT(exchange(&mode) == 0 && mode == 0);
}

/* It fills memory and launches kernels. */
static rdl_status round_on(int device) {
    static _Alignas(64) float values[64], workspace[1024];
    const rdl_tensor x = {values, RDL_FLOAT32, 2, (const int64_t[]){2, 32}, NULL};
    const rdl_cuda_call call = {sizeof call, device, NULL, workspace, sizeof workspace, NULL};
    rdl_scheme *scheme = parse_scheme("int8:group=axis1");
    const rdl_status status = rdl_cuda_round(&call, scheme, &x, &x, NULL);
    rdl_scheme_free(scheme);
    return status;
}

static void expect_failure(void) {
    EXPECT(setenv("EMULATOR_FAIL", failing, 1) == 0);
    EXPECT_FAILS(round_on(0), RDL_DEVICE_ERROR, "the emulator refused");
    EXPECT(unsetenv("EMULATOR_FAIL") == 0);
}

static void fail_at_first_use(void) {
    void *context = push_own_context();
    expect_failure();
    expect_own_state(context);
    EXPECT_OK(round_on(0));
}

static void fail_later(void) {
    void *context = push_own_context();
    EXPECT_OK(round_on(0));
    expect_failure();
    EXPECT_OK(round_on(0));
    expect_own_state(context);
}

static void fail_at_loading(void) {
    expect_failure();
    EXPECT(rdl_cuda_device_count() == 0);
}

static void prepare_device(void) { SURVIVES(rdl_cuda_prepare(0)); }

static void lack_memory_at_first_use(void) {
    void *context = push_own_context();
    run_under(ONE_FAILS, prepare_device);
    expect_own_state(context);
    EXPECT_OK(round_on(0));
}

static void refuse_wrong_device(void) {
    void *context = push_own_context();
    EXPECT(setenv("EMULATOR_WRONG", "1", 1) == 0);
    EXPECT_FAILS(round_on(0), RDL_DEVICE_ERROR, "device 0 gave other bits");
    EXPECT(unsetenv("EMULATOR_WRONG") == 0);
    EXPECT_FAILS(round_on(0), RDL_DEVICE_ERROR, "device 0 gave other bits");
    EXPECT_OK(round_on(1));
    EXPECT_INVALID(round_on(2), "device is 2, but there are 2");
    expect_own_state(context);
}

static void run_selftest(void) {
    EXPECT_OK(rdl_cuda_prepare(0));
    EXPECT(setenv("EMULATOR_WRONG", "1", 1) == 0);
    rdl_selftest_outcome outcome = {.struct_size = sizeof outcome};
    size_t index = 0;
    for (; strcmp(outcome.backend, "cuda:0") != 0; index++) {
        EXPECT_OK(rdl_selftest(index, &outcome));
        EXPECT(outcome.verdict != RDL_VERDICT_END);
    }
    EXPECT(outcome.verdict == RDL_VERDICT_FAILED && strstr(outcome.detail, "the bits differ"));
    EXPECT(unsetenv("EMULATOR_WRONG") == 0);
    EXPECT_OK(rdl_selftest(index, &outcome));
    printf("%s: %s\n", outcome.backend, outcome.detail);
    EXPECT(outcome.verdict == RDL_VERDICT_PASSED);
    EXPECT_TEXT(outcome.backend, "cuda:1");
}

static void for_each(const char *const *functions, void (*body)(void)) {
    for (; *functions; functions++) {
        failing = *functions;
        set_case(failing);
        run_in_child(body);
    }
}

int main(void) {
    for_each((const char *[]){"cuInit", "cuDeviceGetCount", NULL}, fail_at_loading);
    for_each((const char *[]){"cuDeviceGet", "cuDeviceGetAttribute", "cuDevicePrimaryCtxRetain",
                              "cuCtxPushCurrent", "cuThreadExchangeStreamCaptureMode",
                              "cuModuleLoadData", "cuModuleGetFunction", "cuStreamCreate",
                              "cuMemAlloc", "cuLaunchKernel", "cuMemsetD8Async",
                              "cuMemcpyDtoHAsync", "cuStreamSynchronize", "cuMemFree",
                              "cuStreamDestroy", NULL},
             fail_at_first_use);
    for_each((const char *[]){"cuCtxPushCurrent", "cuMemsetD8Async", "cuLaunchKernel", NULL},
             fail_later);
    set_case("a host without memory");
    run_in_child(lack_memory_at_first_use);
    set_case("a wrong device");
    run_in_child(refuse_wrong_device);
    run_in_child(run_selftest);
    return EXIT_SUCCESS;
}
