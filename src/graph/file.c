/* A converted graph as bytes. docs/reference/files.md has the layout. One walk over a node both
 * writes and reads it, so the two cannot disagree. */
#include <inttypes.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "graph/converted.h"
#include "graph/infer.h"
#include "graph/stream.h"

enum { VERSION = 2, HEADER_SIZE = 24, CHECKSUM_SIZE = 4 };
static const char MAGIC[8] = {'\x89', 'R', 'D', 'L', 'I', '8', '\r', '\n'};

/* The CRC-32 of zlib and PNG. */
static uint32_t checksum(const uint8_t *bytes, size_t size) {
    uint32_t table[256], crc = UINT32_MAX;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320u : 0);
    }
    for (size_t i = 0; i < size; i++)
        crc = crc >> 8 ^ table[(crc ^ bytes[i]) & 0xFF];
    return ~crc;
}

static unsigned byte(rdl_stream *s, const char *what, unsigned value, unsigned most) {
    uint8_t stored = (uint8_t)value;
    RDL_STREAM_NUMBER(s, stored);
    if (stored <= most) return stored;
    s->status = RDL_INVALID("%s is %d, but must be at most %u", what, stored, most);
    return 0;
}

static const int32_t *list(rdl_stream *s, const int32_t *values, int32_t *count) {
    RDL_STREAM_NUMBER(s, *count);
    return rdl_stream_array(s, values, (size_t)*count, sizeof *values);
}

static const char *text(rdl_stream *s, const char *value) {
    uint64_t size = value ? strlen(value) + 1 : 0;
    RDL_STREAM_NUMBER(s, size);
    if (size == 0) return NULL;
    const char *own =
        rdl_stream_array(s, value, size - 1 < SIZE_MAX ? (size_t)(size - 1) : SIZE_MAX, 1);
    if (own && strlen(own) != size - 1) s->status = RDL_INVALID("the name holds a zero byte");
    return own;
}

static void walk_fields(rdl_stream *s, rdl_node *node) {
    const rdl_operator op = node->op = byte(s, "the operator", node->op, rdl_last_operator());
    node->function = byte(s, "the function", node->function, RDL_FUNCTION_RELU6);
    node->non_negative = byte(s, "non_negative", node->non_negative, 1);
    node->name = text(s, node->name);
    node->inputs = list(s, node->inputs, &node->input_count);
    node->fused = list(s, node->fused, &node->fused_count);
    RDL_STREAM_NUMBER(s, node->origin);
    RDL_STREAM_NUMBER(s, node->leader);
    for (const rdl_attribute *a = rdl_next_attribute(op, NULL); a; a = rdl_next_attribute(op, a)) {
        if (a->group == RDL_READS_DIVISOR) {
            node->count_padding = byte(s, "count_padding", node->count_padding, 1);
        } else {
            rdl_stream_numbers(s, (char *)node + a->offset, a->count, a->size);
        }
    }
    if (rdl_is(node, RDL_NO_CODES)) return;
    RDL_STREAM_NUMBER(s, node->grid.scale);
    RDL_STREAM_NUMBER(s, node->grid.zero_point);
    RDL_STREAM_NUMBER(s, node->grid.min);
    RDL_STREAM_NUMBER(s, node->grid.max);
}

/* Their sizes follow from fields that have been checked. */
static void walk_parameters(rdl_stream *s, const rdl_graph *graph, rdl_node *node) {
    const rdl_operator_info *info = rdl_operator_info_of(node->op);
    if (info->transfer) info->transfer(s, graph, node);
}

typedef struct header {
    char magic[sizeof MAGIC];
    uint32_t version, count;
    uint64_t size;
} header;

static void walk_header(rdl_stream *s, header *h) {
    rdl_stream_numbers(s, h->magic, sizeof h->magic, 1);
    RDL_STREAM_NUMBER(s, h->version);
    RDL_STREAM_NUMBER(s, h->count);
    RDL_STREAM_NUMBER(s, h->size);
}

static void write_graph(rdl_stream *s, const rdl_graph *graph) {
    header h = {.version = VERSION, .count = (uint32_t)graph->count, .size = s->size};
    memcpy(h.magic, MAGIC, sizeof MAGIC);
    walk_header(s, &h);
    for (int32_t index = 0; index < graph->count; index++) {
        rdl_node node = graph->nodes[index];
        s->panels = graph->weights[index].panels;
        walk_fields(s, &node);
        walk_parameters(s, graph, &node);
    }
    uint32_t sum = s->target ? checksum(s->target, s->used) : 0;
    RDL_STREAM_NUMBER(s, sum);
}

rdl_status rdl_graph_save(const rdl_graph *converted, void *bytes, size_t capacity, size_t *size) {
    if (!size) return RDL_INVALID("size must not be NULL");
    const rdl_status status = rdl_graph_expect(converted, RDL_STAGE_CONVERTED);
    if (status != RDL_OK) return status;
    rdl_stream counter = {.size = SIZE_MAX};
    write_graph(&counter, converted);
    *size = counter.used;
    if (!bytes) return RDL_OK;
    if (capacity < counter.used)
        return RDL_INVALID("capacity is %zu, but the model takes %zu bytes", capacity, *size);
    write_graph(&(rdl_stream){.target = bytes, .size = counter.used}, converted);
    return RDL_OK;
}

/* Leaves the stream over the nodes. */
static rdl_status read_header(rdl_stream *s, header *h) {
    if (s->size < sizeof MAGIC || memcmp(s->source, MAGIC, sizeof MAGIC) != 0)
        return RDL_INVALID("this is not an int8 model: it does not start like one");
    if (s->size < HEADER_SIZE + CHECKSUM_SIZE)
        return RDL_INVALID("the model is cut short: it has only %zu bytes", s->size);
    walk_header(s, h);
    if (h->version < 1 || h->version > VERSION)
        return RDL_INVALID("the model's format is version %" PRIu32 ", but Roundel %s reads only "
                           "versions 1 to %d",
                           h->version, RDL_VERSION, VERSION);
    if (h->size != s->size)
        return RDL_INVALID("the model %s: it has %zu bytes, but its header says %" PRIu64,
                           s->size < h->size ? "is cut short" : "is too long", s->size, h->size);
    s->size -= CHECKSUM_SIZE;
    uint32_t stored = 0;
    rdl_stream end = {.source = s->source + s->size, .size = CHECKSUM_SIZE};
    RDL_STREAM_NUMBER(&end, stored);
    if (stored != checksum(s->source, s->size))
        return RDL_INVALID("the model is damaged: its checksum does not match");
    if (h->count > RDL_GRAPH_MAX_MADE_NODES)
        return RDL_INVALID("the model has %" PRIu32 " nodes, but may have at most %d", h->count,
                           RDL_GRAPH_MAX_MADE_NODES);
    return RDL_OK;
}

static rdl_status read_nodes(rdl_stream *s, uint32_t count, rdl_graph *graph) {
    bool has_output = false;
    for (int32_t index = 0; index < (int32_t)count; index++) {
        rdl_node node = {0};
        walk_fields(s, &node);
        if (s->status != RDL_OK) return RDL_FAIL(s->status, "node %d: %s", index, rdl_last_error());
        s->status = rdl_node_infer(graph, &node);
        if (s->status == RDL_OK) walk_parameters(s, graph, &node);
        if (s->status == RDL_OK) s->status = rdl_converted_append(graph, &node);
        if (s->status != RDL_OK) return rdl_blame(s->status, index, &node);
        has_output |= node.op == RDL_OP_OUTPUT;
        rdl_heap_free(&s->heap);
    }
    if (s->used != s->size)
        return RDL_INVALID("the model has %zu bytes after its last node", s->size - s->used);
    return has_output ? RDL_OK : RDL_INVALID("the model has no output node");
}

rdl_status rdl_graph_load(const void *bytes, size_t size, rdl_graph **converted) {
    if (!bytes || !converted) return RDL_INVALID("bytes and converted must not be NULL");
    rdl_stream s = {.source = bytes, .size = size};
    header h = {0};
    rdl_graph *graph = NULL;
    rdl_status status = read_header(&s, &h);
    if (status == RDL_OK) status = rdl_graph_create(&graph);
    if (status != RDL_OK) return status;
    graph->stage = RDL_STAGE_CONVERTED;
    rdl_float_env env;
    rdl_float_env_enter(&env);
    status = read_nodes(&s, h.count, graph);
    rdl_float_env_leave(&env);
    rdl_heap_free(&s.heap);
    return rdl_graph_hand_over(status, graph, converted);
}
