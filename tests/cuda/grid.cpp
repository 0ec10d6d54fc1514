/* Runs a grid on the host. Each thread is a coroutine that goes on until it must wait, so a missing
 * barrier lets it overtake the others.
 *
 * $EMULATOR_ORDER is forward, reverse or shuffled, for blocks and threads alike.
 * $EMULATOR_DROP_BARRIER=FILE:LINE ignores that barrier. */

/* A fortified longjmp refuses to go to another stack. */
#undef _FORTIFY_SOURCE

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <string_view>
#include <ucontext.h>
#include <vector>

#include "device.hpp"

launch_index threadIdx, blockIdx, gridDim;

namespace {

constexpr unsigned WARP = 32, MOST_THREADS = 1024;
constexpr size_t STACK = 64 << 10;

enum class state { ready, at_barrier, in_exchange, done };

struct thread {
    ucontext_t start;
    jmp_buf paused;
    bool started;
    state now;
    const char *barrier;
};

jmp_buf scheduler;
std::array<thread, MOST_THREADS> threads;
std::array<uint64_t, MOST_THREADS> offered, exchanged;
const emulated_kernel *running;
const void *running_job;
const char *fault;

/* Only a thread's start goes through ucontext, which makes a system call at each switch. */
// NOLINTBEGIN(cert-err52-cpp): no frame is ever unwound.
void resume(thread &next) {
    if (_setjmp(scheduler)) return;
    if (next.started) _longjmp(next.paused, 1);
    next.started = true;
    setcontext(&next.start);
}

void pause(state why) {
    thread &self = threads[threadIdx.x];
    self.now = why;
    if (!_setjmp(self.paused)) _longjmp(scheduler, 1);
}
// NOLINTEND(cert-err52-cpp)

void thread_main() {
    for (;;) {
        running->run(running_job);
        pause(state::done);
    }
}

std::vector<unsigned> in_order(unsigned count) {
    static std::mt19937 generator(1); // NOLINT(cert-msc32-c,cert-msc51-cpp)
    static const char *const named = getenv("EMULATOR_ORDER");
    static const std::string order = named ? named : "";
    std::vector<unsigned> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (order == "reverse") std::reverse(indices.begin(), indices.end());
    if (order == "shuffled") std::shuffle(indices.begin(), indices.end(), generator);
    return indices;
}

bool release(unsigned first, unsigned count, state waiting) {
    const auto begin = threads.begin() + first, end = begin + count;
    const auto waits = [&](const thread &t) {
        return t.now == waiting &&
               (waiting != state::at_barrier || strcmp(t.barrier, begin->barrier) == 0);
    };
    if (!std::all_of(begin, end, waits)) return false;
    std::for_each(begin, end, [](thread &t) { t.now = state::ready; });
    return true;
}

/* A warp runs as far as it can before the next one starts. */
void run_warp(unsigned first) {
    do {
        std::copy_n(offered.begin() + first, WARP, exchanged.begin() + first);
        for (const unsigned lane : in_order(WARP)) {
            threadIdx.x = first + lane;
            if (threads[threadIdx.x].now == state::ready) resume(threads[threadIdx.x]);
        }
    } while (release(first, WARP, state::in_exchange));
}

void start_threads(unsigned count) {
    static std::vector<char> stacks(MOST_THREADS * STACK);
    static unsigned started = 0;
    if (fault) started = 0;
    for (; started < count; started++) {
        ucontext_t &context = threads[started].start;
        threads[started].started = false;
        getcontext(&context);
        context.uc_stack = {&stacks[started * STACK], 0, STACK};
        makecontext(&context, thread_main, 0);
    }
    for (unsigned i = 0; i < count; i++)
        threads[i].now = state::ready;
    fault = nullptr;
}

} // namespace

void wait_for_block(const char *place) {
    static const char *const dropped = getenv("EMULATOR_DROP_BARRIER");
    if (dropped && std::string_view(place).ends_with(dropped)) return;
    threads[threadIdx.x].barrier = place;
    pause(state::at_barrier);
}

const uint64_t *exchange_in_warp(unsigned mask, uint64_t value) {
    if (mask != 0xFFFFFFFFU) fault = "a warp operation leaves threads out";
    offered[threadIdx.x] = value;
    pause(state::in_exchange);
    return &exchanged[threadIdx.x / WARP * WARP];
}

const char *run_grid(const emulated_kernel &kernel, unsigned blocks, unsigned count,
                     const void *job) {
    if (count == 0 || count > MOST_THREADS || count % WARP != 0)
        return "a block is not whole warps";
    running = &kernel;
    running_job = job;
    gridDim.x = blocks;
    for (const unsigned block : in_order(blocks)) {
        blockIdx.x = block;
        start_threads(count);
        do {
            for (const unsigned warp : in_order(count / WARP))
                run_warp(warp * WARP);
        } while (release(0, count, state::at_barrier));
        if (!release(0, count, state::done)) fault = "threads wait for others that never come";
        if (fault) break;
    }
    return fault;
}
