/* With no thread to be had, the caller does all the work. */
#include <errno.h>
#include <stdlib.h>

#include "core/pool.h"
#include "support.h"

static int attempts;

/* Takes the place of the C library's. */
int pthread_create(void *thread, const void *attributes, void *(*start)(void *), void *argument) {
    (void)thread, (void)attributes, (void)start, (void)argument;
    attempts++;
    return EAGAIN;
}

static void mark(void *argument, int index) { *(int *)argument += 1 << index; }

int main(void) {
    int marks = 0;
    rdl_pool_run(NULL, 4, mark, &marks);
    EXPECT(marks == 15 && attempts == 1);
    return EXIT_SUCCESS;
}
