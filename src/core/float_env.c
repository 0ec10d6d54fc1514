#include "core/float_env.h"

#include "core/cpu.h"

/* Writing a control register stalls the pipeline, so it is done only when the value changes. */

#if defined(__x86_64__)

enum { MXCSR_DEFAULT = 0x1f80, MXCSR_FLAGS = 0x3f, MXCSR_SUBNORMAL = 2 };

static uint32_t read_mxcsr(void) {
    uint32_t value;
    __asm__ volatile("stmxcsr %0" : "=m"(value) : : "memory");
    return value;
}

static void write_mxcsr(uint32_t value) {
    __asm__ volatile("ldmxcsr %0" : : "m"(value) : "memory");
}

void rdl_float_env_enter(rdl_float_env *saved) {
    const uint32_t mxcsr = read_mxcsr();
    saved->status = mxcsr & MXCSR_FLAGS;
    saved->control = mxcsr ^ saved->status;
    if (saved->control != MXCSR_DEFAULT) write_mxcsr(MXCSR_DEFAULT);
}

void rdl_float_env_leave(const rdl_float_env *saved) {
    const uint32_t mxcsr = (uint32_t)(saved->control | saved->status);
    if (read_mxcsr() != mxcsr) write_mxcsr(mxcsr);
}

bool rdl_float_env_met_subnormal(void) {
    if (!rdl_cpu_is_slow_on_subnormals()) return false;
    const uint32_t mxcsr = read_mxcsr();
    if (mxcsr & MXCSR_SUBNORMAL) write_mxcsr(mxcsr ^ MXCSR_SUBNORMAL);
    return mxcsr & MXCSR_SUBNORMAL;
}

#elif defined(__aarch64__)

static void write_fpcr(uint64_t value) {
    __asm__ volatile("msr fpcr, %0" : : "r"(value) : "memory");
}

void rdl_float_env_enter(rdl_float_env *saved) {
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved->control) : : "memory");
    __asm__ volatile("mrs %0, fpsr" : "=r"(saved->status) : : "memory");
    if (saved->control != 0) write_fpcr(0);
}

void rdl_float_env_leave(const rdl_float_env *saved) {
    if (saved->control != 0) write_fpcr(saved->control);
    __asm__ volatile("msr fpsr, %0" : : "r"(saved->status) : "memory");
}

#else

void rdl_float_env_enter(rdl_float_env *saved) {
    fegetenv(saved);
    fesetenv(FE_DFL_ENV);
}

void rdl_float_env_leave(const rdl_float_env *saved) { fesetenv(saved); }

#endif

#ifndef __x86_64__
bool rdl_float_env_met_subnormal(void) { return false; }
#endif
