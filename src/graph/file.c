/* A converted graph as bytes. docs/reference/files.md has the layout. One walk over a node both
 * writes and reads it, so the two cannot disagree. */
#include <inttypes.h>
#include <string.h>

#include "core/float_env.h"
#include "core/status.h"
#include "graph/converted.h"
#include "graph/grid.h"
#include "graph/operators.h"

enum { VERSION = 2, HEADER_SIZE = 24, CHECKSUM_SIZE = 4 };
static const char MAGIC[8] = {'\x89', 'R', 'D', 'L', 'I', '8', '\r', '\n'};

/* Reads if it has a source, writes if it has a target, and else only counts. After a failure
 * nothing more happens. */
typedef struct stream {
    const uint8_t *source;
    uint8_t *target;
    size_t used, size;
    rdl_status status;
    rdl_heap heap; /* The arrays of the node being read. */
} stream;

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

/* Between the machine's byte order and little-endian, in either direction. */
static void copy_numbers(uint8_t *to, const uint8_t *from, size_t count, size_t size) {
    const uint16_t one = 1;
    if (*(const uint8_t *)&one == 1) {
        memcpy(to, from, count * size);
        return;
    }
    for (size_t i = 0; i < count * size; i++)
        to[i] = from[i ^ (size - 1)];
}

static bool has_space(stream *s, size_t count, size_t size) {
    if (s->status == RDL_OK && count > (s->size - s->used) / size)
        s->status = RDL_INVALID("it runs past the end of the model");
    return s->status == RDL_OK;
}

static void numbers(stream *s, void *values, size_t count, size_t size) {
    if (count == 0 || !has_space(s, count, size)) return;
    if (s->source) copy_numbers(values, s->source + s->used, count, size);
    if (s->target) copy_numbers(s->target + s->used, values, count, size);
    s->used += count * size;
}

#define NUMBER(s, value) numbers(s, &(value), 1, sizeof(value))

static unsigned byte(stream *s, const char *what, unsigned value, unsigned most) {
    uint8_t stored = (uint8_t)value;
    NUMBER(s, stored);
    if (stored <= most) return stored;
    s->status = RDL_INVALID("%s is %d, but must be at most %u", what, stored, most);
    return 0;
}

/* Returns `values` if writing. What is read is followed by a zero. */
static const void *array(stream *s, const void *values, size_t count, size_t size) {
    if (!has_space(s, count, size)) return NULL;
    void *own = s->source ? rdl_heap_take(&s->heap, count + 1, size) : (void *)values;
    if (s->source && !own) s->status = RDL_OUT_OF_MEMORY;
    if (own) numbers(s, own, count, size);
    return own;
}

static const int32_t *list(stream *s, const int32_t *values, int32_t *count) {
    NUMBER(s, *count);
    return array(s, values, (size_t)*count, sizeof *values);
}

static const char *text(stream *s, const char *value) {
    uint64_t size = value ? strlen(value) + 1 : 0;
    NUMBER(s, size);
    if (size == 0) return NULL;
    const char *own = array(s, value, size - 1 < SIZE_MAX ? (size_t)(size - 1) : SIZE_MAX, 1);
    if (own && strlen(own) != size - 1) s->status = RDL_INVALID("the name holds a zero byte");
    return own;
}

static void walk_fields(stream *s, rdl_node *node) {
    const rdl_operator op = node->op = byte(s, "the operator", node->op, rdl_last_operator());
    node->function = byte(s, "the function", node->function, RDL_FUNCTION_RELU6);
    node->non_negative = byte(s, "non_negative", node->non_negative, 1);
    node->name = text(s, node->name);
    node->inputs = list(s, node->inputs, &node->input_count);
    node->fused = list(s, node->fused, &node->fused_count);
    NUMBER(s, node->origin);
    NUMBER(s, node->leader);
    for (const rdl_attribute *a = rdl_next_attribute(op, NULL); a; a = rdl_next_attribute(op, a)) {
        if (a->group == RDL_READS_DIVISOR) {
            node->count_padding = byte(s, "count_padding", node->count_padding, 1);
        } else {
            numbers(s, (char *)node + a->offset, a->count, a->size);
        }
    }
    if (rdl_is(node, RDL_NO_CODES)) return;
    NUMBER(s, node->grid.scale);
    NUMBER(s, node->grid.zero_point);
    NUMBER(s, node->grid.min);
    NUMBER(s, node->grid.max);
}

static void walk_formula(stream *s, rdl_node *node) {
    enum { WORDS = sizeof(rdl_instruction) / 4 };
    _Static_assert(WORDS == 4, "an instruction is four numbers of 32 bits");
    NUMBER(s, node->instruction_count);
    node->instructions =
        array(s, node->instructions, (size_t)(uint32_t)node->instruction_count * WORDS, 4);
}

/* Their sizes follow from fields that have been checked. */
static void walk_arrays(stream *s, const rdl_graph *graph, rdl_node *node) {
    const bool makes_codes = rdl_grid_is_set(node->grid);
    if (node->op == RDL_OP_TABLE && makes_codes) node->table = array(s, node->table, 256, 1);
    if (node->op == RDL_OP_TABLE && !makes_codes) walk_formula(s, node);
    if (!rdl_is(node, RDL_WEIGHTED)) return;
    const size_t channels = (size_t)node->channels, depth = (size_t)rdl_node_depth(graph, node);
    if (!makes_codes && !rdl_grid_is_set(rdl_input_of(graph, node, 0)->grid)) {
        node->bias = array(s, node->bias, channels, sizeof(float));
        node->weights = array(s, node->weights, channels * depth, sizeof(float));
        return;
    }
    node->weight_scales = array(s, node->weight_scales, channels, sizeof(float));
    node->bias_codes = array(s, node->bias_codes, channels, sizeof(int32_t));
    node->weight_codes = array(s, node->weight_codes, channels * depth, 1);
}

typedef struct header {
    char magic[sizeof MAGIC];
    uint32_t version, count;
    uint64_t size;
} header;

static void walk_header(stream *s, header *h) {
    numbers(s, h->magic, sizeof h->magic, 1);
    NUMBER(s, h->version);
    NUMBER(s, h->count);
    NUMBER(s, h->size);
}

static void write_graph(stream *s, const rdl_graph *graph) {
    header h = {.version = VERSION, .count = (uint32_t)graph->count, .size = s->size};
    memcpy(h.magic, MAGIC, sizeof MAGIC);
    walk_header(s, &h);
    for (int32_t index = 0; index < graph->count; index++) {
        rdl_node node = graph->nodes[index];
        walk_fields(s, &node);
        walk_arrays(s, graph, &node);
    }
    uint32_t sum = s->target ? checksum(s->target, s->used) : 0;
    NUMBER(s, sum);
}

rdl_status rdl_graph_save(const rdl_graph *converted, void *bytes, size_t capacity, size_t *size) {
    if (!size) return RDL_INVALID("size must not be NULL");
    const rdl_status status = rdl_graph_expect(converted, RDL_STAGE_CONVERTED);
    if (status != RDL_OK) return status;
    stream counter = {.size = SIZE_MAX};
    write_graph(&counter, converted);
    *size = counter.used;
    if (!bytes) return RDL_OK;
    if (capacity < counter.used)
        return RDL_INVALID("capacity is %zu, but the model takes %zu bytes", capacity, *size);
    write_graph(&(stream){.target = bytes, .size = counter.used}, converted);
    return RDL_OK;
}

/* Leaves the stream over the nodes. */
static rdl_status read_header(stream *s, header *h) {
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
    uint32_t stored;
    copy_numbers((uint8_t *)&stored, s->source + s->size, 1, CHECKSUM_SIZE);
    if (stored != checksum(s->source, s->size))
        return RDL_INVALID("the model is damaged: its checksum does not match");
    if (h->count > RDL_GRAPH_MAX_MADE_NODES)
        return RDL_INVALID("the model has %" PRIu32 " nodes, but may have at most %d", h->count,
                           RDL_GRAPH_MAX_MADE_NODES);
    return RDL_OK;
}

static rdl_status read_nodes(stream *s, uint32_t count, rdl_graph *graph) {
    bool has_output = false;
    for (int32_t index = 0; index < (int32_t)count; index++) {
        rdl_node node = {0};
        walk_fields(s, &node);
        if (s->status != RDL_OK) return RDL_FAIL(s->status, "node %d: %s", index, rdl_last_error());
        s->status = rdl_node_infer(graph, &node);
        if (s->status == RDL_OK) walk_arrays(s, graph, &node);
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
    stream s = {.source = bytes, .size = size};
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
