/* Makes the library's allocations fail. A program that uses this links to roundel_scarce. */
#ifndef RDL_TESTS_SCARCE_H
#define RDL_TESTS_SCARCE_H

#include "support.h"

typedef enum scarcity { PLENTY, ONE_FAILS, THE_REST_FAIL } scarcity;

/* Makes the call with its first allocation failing, then its second, and so on until it needs no
 * more. Each failure must say so, and leave all that is watched as it was. */
#define SURVIVES(call)                                                                             \
    for (long turn_ = 0; start_turn(turn_), end_turn(__FILE__, __LINE__, call); turn_++)           \
    continue

/* The same, but it stops short of success after that many turns. */
#define SURVIVES_FIRST(turns, call) SURVIVES(turn_ < (turns) ? (call) : RDL_OK)

/* The next SURVIVES writes these bytes when it succeeds. */
void watch(const void *bytes, size_t size);
/* The same for a pointer, which differs from run to run. */
void watch_handle(const void *place);

/* `work` must free all that it took. Returns a digest of the bytes that it watched. */
uint64_t run_under(scarcity kind, void (*work)(void));

/* Runs `work` under each scarcity. It must write the same results. */
void run_in_scarcity(const char *name, void (*work)(void));

/* From now on, prints the return addresses of each allocation that is made to fail. */
void print_failed_sites(void);

void start_turn(long turn);
bool end_turn(const char *file, int line, rdl_status status);

#endif
