"""An int8 model as a C header, a C source file and a weights file."""

import errno
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from string import Template

from roundel._int8.network import Network
from roundel.io.output import atomic

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_RESERVED = re.compile(r"(rdl|roundel)(_.*)?", re.IGNORECASE)
_PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_./:- ")

_SIGNATURE = b"/* An int8 model, exported by Roundel."

_HEADER = Template("""\
/* An int8 model, exported by Roundel. Compile $name.c and link it with libroundel.
 * Each function returns NULL, or a message that lasts until the thread's next call. */
#ifndef ROUNDEL_EXPORTED_${name}_H
#define ROUNDEL_EXPORTED_${name}_H

#include <roundel/runner.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A size is the number of floats in one sample. */
$sizes

typedef struct ${name}_port {
    const char *name; /* UTF-8 */
    int32_t rank;
    int64_t shape[RDL_GRAPH_MAX_RANK]; /* With 1 for the batch. */
} ${name}_port;

extern const ${name}_port ${name}_inputs[${NAME}_INPUT_COUNT];
extern const ${name}_port ${name}_outputs[${NAME}_OUTPUT_COUNT];

/* Loads $name.rdl from `path`. A NULL `context` is the default one. Free the runner with
 * rdl_runner_free(). It serves one run at a time. */
const char *${name}_open(const char *path, rdl_context *context, rdl_runner **runner);

/* The same from the file's bytes, which are not needed afterwards. */
const char *${name}_open_bytes(const void *bytes, size_t size, rdl_context *context,
    rdl_runner **runner);

/* Each array is dense and row-major, and holds `batch` samples. */
const char *${name}_run(rdl_runner *runner, int64_t batch,
    $parameters);

#ifdef __cplusplus
}
#endif

#endif
""")

_SOURCE = Template("""\
/* An int8 model, exported by Roundel. */
#include "$name.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const ${name}_port ${name}_inputs[${NAME}_INPUT_COUNT] = {
$input_ports
};

const ${name}_port ${name}_outputs[${NAME}_OUTPUT_COUNT] = {
$output_ports
};

/* Callers size their arrays by the header, so the weights must agree with it. */
static bool matches(const rdl_graph *graph, rdl_operator op, const ${name}_port *ports, int count) {
    int32_t size = 0;
    int found = 0;
    if (rdl_graph_node_count(graph, &size) != RDL_OK) return false;
    for (int32_t index = 0; index < size; index++) {
        rdl_node node = {.struct_size = sizeof node};
        if (rdl_graph_outline(graph, index, &node) != RDL_OK) return false;
        if (node.op != op) continue;
        if (found == count || node.rank != ports[found].rank ||
            memcmp(node.shape, ports[found].shape, (size_t)node.rank * sizeof *node.shape) != 0)
            return false;
        found++;
    }
    return found == count;
}

const char *${name}_open_bytes(const void *bytes, size_t size, rdl_context *context,
    rdl_runner **runner) {
    rdl_graph *graph = NULL;
    if (rdl_graph_load(bytes, size, &graph) != RDL_OK) return rdl_last_error();
    const char *error = NULL;
    if (!matches(graph, RDL_OP_INPUT, ${name}_inputs, ${NAME}_INPUT_COUNT) ||
        !matches(graph, RDL_OP_OUTPUT, ${name}_outputs, ${NAME}_OUTPUT_COUNT)) {
        error = "the weights are of a model with other inputs or outputs than those in $name.h";
    } else if (rdl_runner_create(context, graph, runner) != RDL_OK) {
        error = rdl_last_error();
    }
    rdl_graph_free(graph);
    return error;
}

/* The caller frees `*bytes`, whatever happens. */
static const char *slurp(FILE *file, char **bytes, size_t *size) {
    if (fgetc(file) == EOF) return ferror(file) ? strerror(errno) : "the file is empty";
    const long length = fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    if (length < 0 || fseek(file, 0, SEEK_SET) != 0) return strerror(errno);
    *bytes = malloc((size_t)length + 1);
    if (!*bytes) return "out of memory for the weights";
    *size = fread(*bytes, 1, (size_t)length, file);
    return ferror(file) ? strerror(errno) : NULL;
}

const char *${name}_open(const char *path, rdl_context *context, rdl_runner **runner) {
    FILE *file = fopen(path, "rb");
    if (!file) return strerror(errno);
    char *bytes = NULL;
    size_t size = 0;
    const char *error = slurp(file, &bytes, &size);
    fclose(file);
    if (!error) error = ${name}_open_bytes(bytes, size, context, runner);
    free(bytes);
    return error;
}

const char *${name}_run(rdl_runner *runner, int64_t batch,
    $parameters) {
    const float *const inputs[] = {$inputs};
    float *const outputs[] = {$outputs};
    const rdl_run run = {
        .struct_size = sizeof run, .batch = batch, .inputs = inputs, .outputs = outputs};
    return rdl_runner_run(runner, &run) == RDL_OK ? NULL : rdl_last_error();
}
""")


def write(model: Network, directory: Path, name: str) -> None:
    """Write the three files. None replaces an old one until all are written."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if not _NAME.fullmatch(name) or _RESERVED.fullmatch(name):
        raise ValueError(
            "name must be a letter and up to 63 letters, digits or underscores, without the "
            f"library's prefix rdl or roundel, not {name!r:.80}"
        )
    fields = _fields(model, name)
    contents = {
        "h": _HEADER.substitute(fields).encode("ascii"),
        "c": _SOURCE.substitute(fields).encode("ascii"),
        "rdl": model._graph.to_bytes(),
    }
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(directory))
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{name}.{suffix}" for suffix in contents]
    for path, start in zip(paths, (_SIGNATURE, _SIGNATURE, contents["rdl"][:8]), strict=True):
        _check_exported(path, start)
    with atomic.new_files(paths, replace=True) as files:
        for file, content in zip(files, contents.values(), strict=True):
            file.write(content)


def _check_exported(path: Path, start: bytes) -> None:
    """The caller names only the directory, which may hold a model.c of its own."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(start)) not in (start, b""):
                raise ValueError(
                    f"{path} is not from an earlier export, and would be lost; choose another "
                    "name or directory"
                )


def _fields(model: Network, name: str) -> dict[str, str]:
    """What the templates lack. The model's own names go only into string literals."""
    fields = {"name": name, "NAME": name.upper()}
    sizes: list[str] = []
    parameters: list[str] = []
    for kind, indices in (("input", model._inputs), ("output", model._outputs)):
        shapes = [model._nodes[index].shape for index in indices]
        prefix = f"#define {name.upper()}_{kind.upper()}"
        sizes.append(f"{prefix}_COUNT {len(shapes)}")
        sizes += [f"{prefix}_{i}_SIZE {math.prod(shape)}" for i, shape in enumerate(shapes)]
        arguments = [f"{kind}{i}" for i in range(len(shapes))]
        parameters += [f"{'const ' * (kind == 'input')}float *{argument}" for argument in arguments]
        fields[f"{kind}s"] = ", ".join(arguments)
        names = [model._names[index] for index in indices]
        fields[f"{kind}_ports"] = "\n".join(map(_port, names, shapes))
    return fields | {"sizes": "\n".join(sizes), "parameters": ", ".join(parameters)}


def _port(name: str, shape: Sequence[int]) -> str:
    # Unlike a hexadecimal escape, an octal one ends after three digits.
    literal = "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in name.encode())
    return f'    {{"{literal}", {len(shape)}, {{{", ".join(map(str, shape))}}}}},'
