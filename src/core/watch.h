/* Asking the caller, now and then, whether a long call should stop. */
#ifndef RDL_CORE_WATCH_H
#define RDL_CORE_WATCH_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#include "core/context.h"

/* Workers read `stopped`. The rest belongs to the calling thread. */
typedef struct rdl_watch {
    atomic_bool stopped;
    pthread_t caller;
    rdl_interrupt_check check;
    void *user;
    int64_t due; /* In nanoseconds. */
} rdl_watch;

/* `work` counts values that would take as long to round. Returns `watch`, or NULL if there is no
 * check or the call will be short. All that follows takes NULL. */
rdl_watch *rdl_watch_start(const rdl_executor *executor, int64_t work, rdl_watch *watch);

bool rdl_watch_poll(rdl_watch *watch);

/* Any worker calls this between pieces of work, each of microseconds or more. */
static inline bool rdl_should_stop(rdl_watch *watch) { return watch && rdl_watch_poll(watch); }

/* Asks no more, so that what follows is done whole. Returns the status so far. */
rdl_status rdl_watch_end(rdl_watch *watch, rdl_status status);

#endif
