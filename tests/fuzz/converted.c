#include "converted.h"

#include <math.h>

#include "random_graph.h"

enum { MOST_NODES = 256, MOST_WORK = 1 << 21, MOST_SAMPLE = 1 << 16 };

uint8_t *save_graph(const rdl_graph *converted, size_t *size) {
    EXPECT_OK(rdl_graph_save(converted, NULL, 0, size));
    uint8_t *bytes = block(*size);
    EXPECT_OK(rdl_graph_save(converted, bytes, *size, size));
    return bytes;
}

static bool is_quick(const rdl_graph *graph, int32_t count) {
    double work = 0;
    for (int32_t index = 0; index < count; index++) {
        const rdl_node node = node_of(graph, index);
        double each = fmax(1, (double)node.window[0]) * fmax(1, (double)node.window[1]);
        if (node.weight_codes) {
            const rdl_node x = node_of(graph, node.inputs[0]);
            each *=
                (double)x.shape[node.op == RDL_OP_LINEAR ? x.rank - 1 : 1] / (double)node.groups;
        }
        if (sample_size(&node) > MOST_SAMPLE) return false;
        work += each * (double)sample_size(&node);
    }
    return work <= MOST_WORK && count <= MOST_NODES;
}

typedef struct ports {
    float *arrays[MOST_NODES];
    size_t sizes[MOST_NODES], count;
} ports;

static ports make_ports(const rdl_graph *graph, int32_t count, rdl_operator op, int64_t batch) {
    ports p = {.count = 0};
    for (int32_t index = 0; index < count; index++) {
        const rdl_node node = node_of(graph, index);
        if (node.op != op) continue;
        p.sizes[p.count] = (size_t)(batch * sample_size(&node)) * sizeof(float);
        p.arrays[p.count] = block(p.sizes[p.count]);
        p.count++;
    }
    return p;
}

static void run_everywhere(const rdl_graph *graph, const rdl_graph *loaded, int32_t count) {
    const int64_t batch = take(1, 2);
    const ports inputs = make_ports(graph, count, RDL_OP_INPUT, batch);
    for (size_t i = 0; i < inputs.count; i++)
        fill_values(inputs.arrays[i], inputs.sizes[i] / sizeof(float), i);
    ports first = {.count = 0};
    for (size_t i = 0; context_at(i); i++) {
        rdl_runner *runner = NULL;
        const rdl_status status = rdl_runner_create(context_at(i), i ? loaded : graph, &runner);
        if (status == RDL_OUT_OF_MEMORY) return;
        EXPECT_OK(status);
        const ports outputs = make_ports(graph, count, RDL_OP_OUTPUT, batch);
        const rdl_run run = {sizeof run, batch, (const float *const *)inputs.arrays,
                             .outputs = outputs.arrays};
        const rdl_status ran = rdl_runner_run(runner, &run);
        rdl_runner_free(runner);
        /* Float nodes may make a NaN for a quantize node, but then on every backend. */
        if (i == 0 && ran == RDL_UNREPRESENTABLE) return;
        EXPECT_OK(ran);
        if (i == 0) first = outputs;
        for (size_t port = 0; port < outputs.count; port++)
            EXPECT(same_bytes(outputs.arrays[port], first.arrays[port], outputs.sizes[port]));
    }
}

void check_converted(const rdl_graph *converted) {
    size_t size, size_again;
    const uint8_t *bytes = save_graph(converted, &size);
    rdl_graph *loaded = NULL;
    EXPECT_OK(rdl_graph_load(bytes, size, &loaded));
    const uint8_t *again = save_graph(loaded, &size_again);
    EXPECT(size_again == size && same_bytes(again, bytes, size));
    int32_t count;
    EXPECT_OK(rdl_graph_node_count(converted, &count));
    if (is_quick(converted, count)) {
        run_everywhere(converted, loaded, count);
    } else {
        rdl_runner *runner = NULL;
        (void)ACCEPTED(rdl_runner_create(NULL, loaded, &runner));
        rdl_runner_free(runner);
    }
    rdl_graph_free(loaded);
}
