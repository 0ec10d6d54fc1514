#include "torch.h"

#include <dlfcn.h>

#include "dlpack.h"
#include "functions.h"
#include "signals.h"

/* From torch's stable C ABI. Each returns 0 on success, but for the codes of a dtype or device. */
typedef void (*range_function)(int64_t begin, int64_t end, void *argument);
typedef int32_t (*parallel_for_function)(int64_t begin, int64_t end, int64_t grain,
                                         range_function function, void *argument);
typedef int32_t (*thread_count_function)(uint32_t *count);
typedef int32_t (*code_function)(void);
typedef int32_t (*from_blob_function)(void *data, int64_t rank, const int64_t *shape,
                                      const int64_t *strides, int64_t offset, int32_t dtype,
                                      int32_t device_type, int32_t device_index, void **tensor);
typedef int32_t (*randint_function)(void *out, int64_t low, int64_t high, const int64_t *shape,
                                    int64_t rank);

static const int64_t SEED_LIMIT = INT64_C(1) << 62; /* As in _bridge/tensors.py. */

/* Written with the interpreter's lock held, and kept for the life of the process, as torch is. */
static struct {
    PyObject *tensor_type;
    PyObject *is_neg, *storage_offset; /* Functions of a tensor. */
    PyObject *empty_like, *new_empty;
    PyObject *empty_strided, *dtypes; /* Or None, and a tuple in the order of rdl_dtype. */
    PyObject *to_dlpack;
    dlpack_describe describe;
    parallel_for_function parallel_for;
    thread_count_function thread_count;
    rdl_context *context; /* NULL, the default one, if torch does not lend its threads. */
    randint_function randint;
    void *seed_tensor; /* A view of `seed`, or NULL. */
    int64_t seed;
} torch;

typedef struct bound_task {
    rdl_task task;
    void *argument;
} bound_task;

static void run_range(int64_t begin, int64_t end, void *argument) {
    const bound_task *bound = argument;
    for (int64_t index = begin; index < end; index++)
        bound->task(bound->argument, (int)index);
}

/* Torch's status only reports an exception from the range function, and C throws none. */
static void run_on_torch_threads(void *Py_UNUSED(user), int count, rdl_task task, void *argument) {
    bound_task bound = {task, argument};
    torch.parallel_for(0, count, 1, run_range, &bound);
}

/* ISO C has no cast from an object pointer to a function pointer; this is POSIX's way. */
#define FIND(library, function, name) (*(void **)&(function) = dlsym(library, name))

static void find_generator(void *library) {
    code_function int64, host;
    from_blob_function from_blob;
    const int64_t no_axes = 0;
    if (!torch.seed_tensor && FIND(library, int64, "aoti_torch_dtype_int64") &&
        FIND(library, host, "aoti_torch_device_type_cpu") &&
        FIND(library, from_blob, "aoti_torch_create_tensor_from_blob") &&
        FIND(library, torch.randint, "aoti_torch_cpu_randint_low_out"))
        from_blob(&torch.seed, 0, &no_axes, &no_axes, 0, int64(), host(), 0, &torch.seed_tensor);
}

/* `path` names a loaded library that depends on the one with torch's C ABI. */
static bool find_abi(const char *path) {
    void *library = torch.context ? NULL : dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return true;
    FIND(library, torch.parallel_for, "torch_parallel_for");
    FIND(library, torch.thread_count, "torch_get_num_threads");
    find_generator(library);
    dlclose(library);
    if (!torch.parallel_for || !torch.thread_count) return true;
    const rdl_context_options options = {
        .struct_size = sizeof options, .num_threads = 1, .parallel_for = run_on_torch_threads};
    if (!succeeded(rdl_context_create(&options, &torch.context))) return false;
    rdl_set_interrupt_check(torch.context, handler_raised, NULL);
    return true;
}

rdl_context *torch_context(void) {
    uint32_t count = 0;
    if (torch.context && torch.thread_count(&count) == 0)
        rdl_set_num_threads(torch.context, count < RDL_MAX_THREADS ? (int)count : RDL_MAX_THREADS);
    return torch.context;
}

static dlpack_describe find_describe(PyObject *capsule) {
    static const char name[] = "dlpack_exchange_api";
    if (!PyCapsule_IsValid(capsule, name)) return NULL;
    const dlpack_exchange *table = PyCapsule_GetPointer(capsule, name);
    while (table && table->major != DLPACK_MAJOR)
        table = table->older;
    return table ? table->describe : NULL;
}

static void keep(PyObject **place, PyObject *object) {
    PyObject *previous = *place;
    *place = Py_NewRef(object);
    Py_XDECREF(previous);
}

PyObject *core_attach_torch(PyObject *Py_UNUSED(module), PyObject *const *arguments,
                            Py_ssize_t count) {
    PyObject *is_neg = NULL, *storage_offset = NULL, *empty_like = NULL, *new_empty = NULL;
    PyObject *empty_strided = NULL, *dtypes = NULL;
    if (!expect_count(count, 5) ||
        !PyArg_ParseTuple(arguments[1], "OOOOOO", &is_neg, &storage_offset, &empty_like, &new_empty,
                          &empty_strided, &dtypes))
        return NULL;
    const char *path = PyBytes_AsString(arguments[4]);
    if (!path || !find_abi(path)) return NULL;
    keep(&torch.tensor_type, arguments[0]);
    keep(&torch.is_neg, is_neg);
    keep(&torch.storage_offset, storage_offset);
    keep(&torch.empty_like, empty_like);
    keep(&torch.new_empty, new_empty);
    keep(&torch.empty_strided, empty_strided);
    keep(&torch.dtypes, dtypes);
    keep(&torch.to_dlpack, arguments[2]);
    torch.describe = find_describe(arguments[3]);
    return PyBool_FromLong(torch.context != NULL);
}

/* No mode or transform may be watching: one would run Python, and let another thread at `seed`. */
bool torch_draw_seed(uint64_t *seed) {
    const int64_t no_axes = 0;
    if (!torch.seed_tensor || torch.randint(torch.seed_tensor, 0, SEED_LIMIT, &no_axes, 0))
        return decline("needs a seed that torch's C ABI does not give");
    *seed = (uint64_t)torch.seed;
    return true;
}

PyObject *core_try_draw(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(arguments),
                        Py_ssize_t count) {
    uint64_t seed = 0;
    if (!expect_count(count, 0) || !torch_draw_seed(&seed)) return none_if_declined();
    return PyLong_FromUnsignedLongLong(seed);
}

bool is_torch_tensor(PyObject *object) {
    return torch.tensor_type && PyObject_TypeCheck(object, (PyTypeObject *)torch.tensor_type);
}

PyObject *torch_empty_like(PyObject *like, const rdl_tensor *view) {
    /* With more axes, even the stride of an axis of one value says what the memory format is. */
    const bool plain = torch.empty_strided != Py_None && view->rank <= 3 && view->data &&
                       is_dense(view, item_size_of(view->dtype));
    if (!plain) return PyObject_CallFunctionObjArgs(torch.empty_like, like, NULL);
    int64_t steps[3], step = 1;
    for (int axis = view->rank - 1; axis >= 0; step *= view->shape[axis--])
        steps[axis] = step;
    PyObject *shape = new_shape(view->rank, view->shape);
    PyObject *strides = shape ? new_shape(view->rank, steps) : NULL;
    PyObject *dtype = strides ? PyTuple_GetItem(torch.dtypes, view->dtype) : NULL;
    PyObject *result =
        dtype ? PyObject_CallFunctionObjArgs(torch.empty_strided, shape, strides, dtype, NULL)
              : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return result;
}

PyObject *torch_new_empty(PyObject *like, int rank, const int64_t *shape, PyObject *dtype) {
    /* Torch parses sizes sooner one by one than as a tuple. */
    PyObject *arguments = PyTuple_New(1 + rank);
    for (int index = 0; arguments && index <= rank; index++) {
        PyObject *item = index ? PyLong_FromLongLong(shape[index - 1]) : Py_NewRef(like);
        if (!item || PyTuple_SetItem(arguments, index, item)) Py_CLEAR(arguments);
    }
    if (!arguments) return NULL;
    PyObject *keywords = dtype == Py_None ? NULL : Py_BuildValue("{sO}", "dtype", dtype);
    PyObject *result =
        keywords || dtype == Py_None ? PyObject_Call(torch.new_empty, arguments, keywords) : NULL;
    Py_XDECREF(keywords);
    Py_DECREF(arguments);
    return result;
}

static const char NO_MEMORY[] = "has no memory: its storage was freed or never made";

/* Strides stay in elements, and the dtype is left to the caller. */
static bool copy_view(const dlpack_tensor *source, int device, borrowed_tensor *tensor,
                      int64_t *count) {
    if (device != ON_HOST) {
        if (source->device_type != DLPACK_CUDA || source->device_index != device)
            return decline("is not in that GPU's memory");
    } else if (source->device_type != DLPACK_CPU && source->device_type != DLPACK_PINNED) {
        return decline("is not in the host's memory");
    }
    if (source->rank > RDL_MAX_RANK) {
        PyErr_Format(PyExc_ValueError, "a tensor has at most %d axes, not %d", RDL_MAX_RANK,
                     source->rank);
        return false;
    }
    uint64_t values = 1;
    for (int axis = source->rank - 1; axis >= 0; axis--) {
        tensor->shape[axis] = source->shape[axis];
        tensor->strides[axis] = source->strides ? source->strides[axis] : (int64_t)values;
        values *= (uint64_t)source->shape[axis];
    }
    if (values && !source->data) return decline(NO_MEMORY);
    *count = (int64_t)values;
    tensor->view = (rdl_tensor){.data = values ? (char *)source->data + source->byte_offset : NULL,
                                .rank = source->rank,
                                .shape = tensor->shape,
                                .strides = tensor->strides};
    return true;
}

/* Of `source`, only the type is still valid afterwards. */
static bool describe(PyObject *object, int device, dlpack_tensor *source, borrowed_tensor *tensor,
                     int64_t *count) {
    PyObject *capsule = NULL;
    bool described = false;
    if (torch.describe) {
        described = torch.describe(object, source) == 0;
    } else {
        capsule = PyObject_CallFunctionObjArgs(torch.to_dlpack, object, NULL);
        const dlpack_tensor *held = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
        if (held) *source = *held;
        described = held != NULL;
    }
    if (!described) PyErr_Clear();
    const bool copied =
        described ? copy_view(source, device, tensor, count) : decline("is not strided");
    Py_XDECREF(capsule);
    return copied;
}

static bool read_dtype(const dlpack_tensor *source, rdl_dtype *dtype) {
    const int bits = source->type_lanes == 1 ? source->type_bits : 0;
    const bool ieee = source->type_code == DLPACK_FLOAT;
    if (ieee && bits == 32) {
        *dtype = RDL_FLOAT32;
    } else if (ieee && bits == 64) {
        *dtype = RDL_FLOAT64;
    } else if (bits == 16 && (ieee || source->type_code == DLPACK_BFLOAT)) {
        *dtype = ieee ? RDL_FLOAT16 : RDL_BFLOAT16;
    } else {
        return decline("is not float32, float64, float16 or bfloat16");
    }
    return true;
}

/* Negative on failure, with an exception. */
static long long ask(PyObject *function, PyObject *object) {
    PyObject *answer = PyObject_CallFunctionObjArgs(function, object, NULL);
    if (!answer) return -1;
    const long long number = PyLong_AsLongLong(answer);
    Py_DECREF(answer);
    return number;
}

bool check_holds_values(PyObject *object, const rdl_tensor *view, Py_ssize_t item_size) {
    /* Only floats and complex numbers are ever negated lazily. */
    const long long negated = item_size > 1 ? ask(torch.is_neg, object) : 0;
    if (negated) return negated > 0 && decline("is lazily negated: clone it");
    /* No tensor has 16 TiB before it in its storage, and most real addresses are that high. */
    const uint64_t address = (uintptr_t)view->data;
    if (address >> 44 && !(address >> 57)) return true;
    const long long offset = ask(torch.storage_offset, object);
    if (offset < 0) return false;
    /* Torch adds a view's offset to its storage's address even when that is NULL. */
    const bool from_null = address == (uint64_t)offset * (uint64_t)item_size;
    return !(view->data && from_null) || decline(NO_MEMORY);
}

bool view_torch_tensor(PyObject *object, int device, borrowed_tensor *tensor) {
    dlpack_tensor source;
    int64_t count = 0;
    if (!describe(object, device, &source, tensor, &count) ||
        !read_dtype(&source, &tensor->view.dtype))
        return false;
    const int64_t item_size = source.type_bits / 8;
    for (int axis = 0; axis < tensor->view.rank; axis++)
        tensor->strides[axis] *= item_size;
    tensor->bytes = (Py_ssize_t)((uint64_t)count * (uint64_t)item_size);
    return true;
}

bool is_dense(const rdl_tensor *view, int64_t step) {
    for (int axis = view->rank - 1; axis >= 0; axis--) {
        if (view->shape[axis] != 1 && view->strides[axis] != step) return false;
        step *= view->shape[axis];
    }
    return true;
}

uint8_t *view_torch_bytes(PyObject *object, Py_ssize_t size) {
    dlpack_tensor source;
    borrowed_tensor tensor;
    int64_t count = 0;
    if (!(is_torch_tensor(object) || decline("is not torch's")) ||
        !describe(object, ON_HOST, &source, &tensor, &count)) {
        raise_if_declined();
        return NULL;
    }
    if (source.type_bits == 8 && count == size && is_dense(&tensor.view, 1))
        return tensor.view.data;
    PyErr_Format(PyExc_ValueError, "expected a dense tensor of %zd bytes", size);
    return NULL;
}

bool view_torch_buffer(PyObject *object, int device, rdl_buffer *buffer) {
    dlpack_tensor source;
    borrowed_tensor tensor;
    int64_t count = 0;
    if (!(is_torch_tensor(object) || decline("is not torch's")) ||
        !describe(object, device, &source, &tensor, &count))
        return false;
    if (count > 0 && !is_dense(&tensor.view, 1)) return decline("is not contiguous");
    const Py_ssize_t item_size = source.type_bits * source.type_lanes / 8;
    *buffer = (rdl_buffer){.data = tensor.view.data, .size = (size_t)(count * item_size)};
    return check_holds_values(object, &tensor.view, item_size);
}
