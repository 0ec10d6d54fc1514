#define _POSIX_C_SOURCE 200809L

#include "core/watch.h"

#include "core/clock.h"
#include "core/status.h"

/* A check may have to wait for a lock, as for Python's. */
enum { INTERVAL_NANOSECONDS = 100000000, LEAST_WORK = 1 << 25 };

rdl_watch *rdl_watch_start(const rdl_executor *executor, int64_t work, rdl_watch *watch) {
    if (!executor->interrupt_check || work < LEAST_WORK) return NULL;
    atomic_init(&watch->stopped, false);
    watch->caller = pthread_self();
    watch->check = executor->interrupt_check;
    watch->user = executor->interrupt_user;
    watch->due = 0;
    return watch;
}

bool rdl_watch_poll(rdl_watch *watch) {
    if (atomic_load_explicit(&watch->stopped, memory_order_relaxed)) return true;
    if (!pthread_equal(pthread_self(), watch->caller) || !watch->check) return false;
    if (rdl_nanoseconds() < watch->due) return false;
    const bool stop = watch->check(watch->user);
    watch->due = rdl_nanoseconds() + INTERVAL_NANOSECONDS;
    if (stop) atomic_store_explicit(&watch->stopped, true, memory_order_relaxed);
    return stop;
}

rdl_status rdl_watch_end(rdl_watch *watch, rdl_status status) {
    if (!watch) return status;
    watch->check = NULL;
    if (!atomic_load(&watch->stopped)) return status;
    return RDL_FAIL(RDL_INTERRUPTED, "the call was interrupted");
}
