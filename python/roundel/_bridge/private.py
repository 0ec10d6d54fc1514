"""The private names of torch that the package uses.

A name is declared below with its type and its path, and has no value until it is first used. So
one that a new torch has dropped breaks only the calls that need it, and says so. Write
`private.name` where it is used: `from ... import name` would look it up at import.

A module `__getattr__` does the look-up because Dynamo runs it and does not trace it.

Left where they are used: a module's `_parameters`, `_buffers` and `_modules`, which small calls
read, and the names that torch reads from us or writes into keys, such as `_apply` and `_orig_mod`.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
_Any = Callable[..., Any]
_Flag = Callable[..., bool]
_Number = Callable[..., int]

# What is watching an operation.
functorch_is_active: Annotated[_Flag, "torch._C._are_functorch_transforms_active"]
is_tracing: Annotated[_Flag, "torch._C._is_tracing"]
is_fx_tracing: Annotated[_Flag, "torch.fx._symbolic_trace.is_fx_symbolic_tracing"]
is_any_autocast_enabled: Annotated[_Flag, "torch._C._is_any_autocast_enabled"]
dispatch_mode_count: Annotated[_Number, "torch._C._len_torch_dispatch_stack"]
dispatch_mode: Annotated[_Any, "torch._C._get_dispatch_mode"]
PROXY_MODE: Annotated[object, "torch._C._TorchDispatchModeKey.PROXY"]
function_mode: Annotated[_Any, "torch.overrides._get_current_function_mode"]
function_modes: Annotated[_Any, "torch.overrides._get_current_function_mode_stack"]
pop_function_mode: Annotated[_Any, "torch.overrides._pop_mode_temporarily"]
without_dispatch_modes: Annotated[_Any, "torch.utils._python_dispatch._disable_current_modes"]
without_functorch: Annotated[_Any, "torch._C._DisableFuncTorch"]
dynamo_context: Annotated[_Any, "torch._guards.CompileContext.try_get"]
dynamo_frame: Annotated[_Any, "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx"]
DeviceContext: Annotated[type, "torch.utils._device.DeviceContext"]

# Tensors.
extension: Annotated[Any, "torch._C"]
dispatch_keys: Annotated[_Any, "torch._C._dispatch_keys"]
PYTHON_KEY: Annotated[object, "torch._C.DispatchKey.Python"]
has_storage: Annotated[_Flag, "torch._C._has_storage"]
storage_use_count: Annotated[_Number, "torch._C._storage_Use_Count"]
is_zero_tensor: Annotated[_Flag, "torch.Tensor._is_zerotensor"]
sparse_values: Annotated[Callable[..., Tensor], "torch.Tensor._values"]
increment_version: Annotated[_Any, "torch._C._increment_version"]
make_subclass: Annotated[_Any, "torch.Tensor._make_subclass"]
make_wrapper_subclass: Annotated[_Any, "torch.Tensor._make_wrapper_subclass"]
swap_tensor_impl: Annotated[_Any, "torch._C._swap_tensor_impl"]
can_share_data: Annotated[_Flag, "torch._has_compatible_shallow_copy_type"]
parse_to: Annotated[_Any, "torch._C._nn._parse_to"]
empty_strided_cpu: Annotated[_Any, "torch._C._dynamo.guards._empty_strided_cpu"]
foreach_mul_: Annotated[_Any, "torch._foreach_mul_"]
foreach_div_: Annotated[_Any, "torch._foreach_div_"]

# Autograd.
BelowAutograd: Annotated[_Any, "torch._C._AutoDispatchBelowAutograd"]
is_forward_grad_enabled: Annotated[_Flag, "torch._C._is_fwd_grad_enabled"]
set_forward_grad_enabled: Annotated[_Any, "torch.autograd.forward_ad._set_fwd_grad_enabled"]
SingleLevelFunction: Annotated[type, "torch.autograd.function._SingleLevelFunction"]
allow_single_level: Annotated[_Any, "torch._functorch.utils.enable_single_level_autograd_function"]
set_grad_enabled: Annotated[_Any, "torch._C._set_grad_enabled"]
graph_task_id: Annotated[_Number, "torch._C._current_graph_task_id"]
queue_callback: Annotated[_Any, "torch.autograd.Variable._execution_engine.queue_callback"]
saved_tensors_hooks: Annotated[_Any, "torch._C._autograd._top_saved_tensors_default_hooks"]

# Graphs and modules.
OpOverload: Annotated["type[torch._ops.OpOverload[Any, Any]]", "torch._ops.OpOverload"]
HigherOrderOperator: Annotated[
    "type[torch._ops.HigherOrderOperator]", "torch._ops.HigherOrderOperator"
]
BatchNorm: Annotated["type[torch.nn.BatchNorm1d]", "torch.nn.modules.batchnorm._BatchNorm"]
allow_side_effects: Annotated[
    _Any, "torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer"
]
onnx_impl: Annotated[_Any, "torch.onnx._internal.exporter._torchlib._torchlib_registry.onnx_impl"]

# Nested containers.
keystr: Annotated[Callable[..., str], "torch.utils._pytree.keystr"]
tree_flatten: Annotated[_Any, "torch.utils._pytree.tree_flatten"]
tree_is_leaf: Annotated[_Flag, "torch.utils._pytree.tree_is_leaf"]
tree_leaves: Annotated[Callable[..., list[Any]], "torch.utils._pytree.tree_leaves"]
tree_leaves_with_path: Annotated[_Any, "torch.utils._pytree.tree_leaves_with_path"]
tree_map: Annotated[_Any, "torch.utils._pytree.tree_map"]
tree_map_only: Annotated[_Any, "torch.utils._pytree.tree_map_only"]
tree_map_with_path: Annotated[_Any, "torch.utils._pytree.tree_map_with_path"]

# Process groups.
default_store: Annotated[_Any, "torch.distributed.distributed_c10d._get_default_store"]
object_device: Annotated[_Any, "torch.distributed.distributed_c10d._get_object_coll_device"]

# Variables. Each is a function that reads the present value.
forward_ad_level: Annotated[_Number, "torch.autograd.forward_ad._current_level", "variable"]


def _missing(path: str) -> NoReturn:
    raise RuntimeError(
        f"this call needs {path}, a private name that torch {torch.__version__} does not have: "
        "upgrade Roundel, or install an older torch (2.10 or later)"
    )


def _declaration(name: str) -> tuple[str, ...]:
    if (declared := sys.modules[__name__].__annotations__.get(name)) is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return tuple(declared.__metadata__)


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def _look_up(name: str) -> Any:
    path, *is_variable = _declaration(name)
    if (value := _find(path)) is None:
        _missing(path)
    if is_variable:
        owner, _, attribute = path.rpartition(".")
        value = functools.partial(getattr, pkgutil.resolve_name(owner), attribute)
    globals()[name] = value
    return value


if not TYPE_CHECKING:  # Or any misspelt name would pass.
    __getattr__ = _look_up


def has(name: str) -> bool:
    """For what must be set up ahead of the calls that need it, and must not fail other calls."""
    return _find(_declaration(name)[0]) is not None


def _member(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        _missing(f"{type(owner).__module__}.{type(owner).__qualname__}.{name}")


def schema(operator: object) -> Any:
    """The arguments and results of an OpOverload."""
    return _member(operator, "_schema")


def overload_name(operator: object) -> Any:
    """Such as "Tensor" for aten.add.Tensor."""
    return _member(operator, "_overloadname")


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor: not a view, as `to_local` gives."""
    shard: Tensor = _member(tensor, "_local_tensor")
    return shard


def loss_scale(scaler: object) -> Tensor | None:
    """A GradScaler's, without `get_scale`'s wait for a GPU. None before its first use."""
    scale: Tensor | None = _member(scaler, "_scale")
    return scale


def overflow_flags(scaler: object, optimizer: object) -> list[Tensor]:
    """Those that a GradScaler's next `update` will read, one for each device."""
    return list(_member(scaler, "_found_inf_per_device")(optimizer).values())


def storage_users(storage: object) -> int:
    """How many tensors and storage objects hold these bytes."""
    count: int = sys.modules[__name__].storage_use_count(_member(storage, "_cdata"))
    return count


def version(tensor: Tensor) -> int:
    """A count that each write in place raises."""
    count: int = _member(tensor, "_version")
    return count


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[_Any]:
    """Those that `register_{kind}_hook` has added, for a kind such as "state_dict_pre"."""
    return list(_member(optimizer, f"_optimizer_{kind}_hooks").values())


def forward_pre_hooks(module: torch.nn.Module) -> dict[int, _Any]:
    """By the id of each one's handle."""
    hooks: dict[int, _Any] = _member(module, "_forward_pre_hooks")
    return hooks


def pre_hook_keys(module: torch.nn.Module, hook: _Any) -> list[int]:
    """The ids under which `hook` is among the module's forward pre-hooks."""
    return [key for key, each in forward_pre_hooks(module).items() if each is hook]


def intercepts_forward(modules: Iterable[Any], harmless: str = "") -> bool:
    """Whether calling one of these, with no gradient, does more than its class's `forward`.

    Forward hooks that the Python module named `harmless` defines do not count.
    """
    everywhere: Any = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return True
    for module in modules:
        if module._forward_pre_hooks or "forward" in module.__dict__:
            return True
        if (hooks := module._forward_hooks) and any(
            getattr(hook, "__module__", None) != harmless for hook in hooks.values()
        ):
            return True
    return False


def is_traced(container: object) -> bool:
    """While Dynamo traces: whether the code has so far read or changed this dictionary."""
    return container in _member(_look_up("dynamo_frame")().output, "side_effects")


def remove_forward_pre_hook(module: torch.nn.Module, key: int) -> None:
    """What its handle would do. The id, unlike the handle, serves for a copy of the module too."""
    del forward_pre_hooks(module)[key]
    _member(module, "_forward_pre_hooks_with_kwargs").pop(key, None)


def state_dict_hooks(module: torch.nn.Module) -> list[dict[int, _Any]]:
    """The module's own tables of those that follow `state_dict` and precede `load_state_dict`."""
    return [_member(module, name) for name in ("_state_dict_hooks", "_load_state_dict_pre_hooks")]


def non_persistent_buffers(module: torch.nn.Module) -> set[str]:
    names: set[str] = _member(module, "_non_persistent_buffers_set")
    return names


def padding_of(convolution: torch.nn.Module) -> list[int]:
    """As `functional.pad` takes it, whether it was given as numbers or as "same"."""
    sides: list[int] = _member(convolution, "_reversed_padding_repeated_twice")
    return sides


def refresh_flat_weights(layer: torch.nn.RNNBase) -> None:
    """Have a recurrent layer list its weights again, after some were replaced."""
    _member(layer, "_init_flat_weights")()


def padding_by_side(layer: torch.nn.Conv2d) -> list[int]:
    """Left, right, top and bottom, with "same" worked out."""
    sides: list[int] = _member(layer, "_reversed_padding_repeated_twice")
    return sides


def zero_padding_row(layer: torch.nn.Embedding) -> None:
    _member(layer, "_fill_padding_idx_with_zero")()


def single_level(derivative: type[torch.autograd.Function]) -> Any:
    """Under torch.func, 2.16 applies an old-style Function only if it has a lesser base class."""
    keys = "forward", "backward", "jvp", "_compiled_autograd_key"
    methods = {key: staticmethod(_member(derivative, key)) for key in keys}
    return type(derivative.__name__, (_look_up("SingleLevelFunction"),), methods)


# What follows runs at import, or has a public equivalent, so none of it fails.


def exchange_table() -> object:
    """DLPack's table of C functions, if this torch has one."""
    return getattr(Tensor, "__dlpack_c_exchange_api__", None)


def is_exporting() -> bool:
    """In torch 2.10, Dynamo answers True to torch.compiler.is_exporting while it only compiles."""
    # 2.16 has no such flag.
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag


def constant_result(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the seconds that Dynamo's import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def disable_dynamo(function: Function) -> Function:
    """torch.compiler.disable, with Dynamo's import put off to the first call where torch can."""
    disabled: Function = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)
    return disabled
