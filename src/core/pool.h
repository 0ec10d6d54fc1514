/* The process's pool of worker threads. */
#ifndef RDL_CORE_POOL_H
#define RDL_CORE_POOL_H

#include <roundel/context.h>

/* An rdl_parallel_for; `user` is ignored. The pool grows to `count` - 1 workers. The caller runs
 * every task that no worker takes, so a call finishes even if it is nested in another, or if no
 * thread can be started. */
void rdl_pool_run(void *user, int count, rdl_task task, void *argument);

/* Notes that a short call begins, and says whether the one before it began so lately that a worker
 * would have stayed awake. */
bool rdl_pool_note_call(void);

#endif
