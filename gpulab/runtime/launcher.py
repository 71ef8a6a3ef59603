"""A launcher for Triton kernels that does less than Triton's own on each call."""

import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, cast

import torch
import triton

type Grid = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]

SCALARS = (int, float, bool, type(None))
# What Triton specialises a kernel on, for an argument of each kind, as Python source.
TENSOR = "{0}.dtype, {0}.get_device(), not (_at_{0} := {0}.data_ptr()) & 15"
INTEGER = "({0} == 1 or (2 if {0} & 15 else 16) if 0 <= {0} < 2**31 else _wide({0}))"
# A loop over the arguments would take as long as the launch, so it is written out for their types.
LAUNCH = """
def launch(_grid, /, {parameters}, **_options):
    if {other_types}:
        return _self._retype(_grid, ({arguments},), _options)
    _key = ({key}, _options and tuple(_options.items()) or None)
    _cubin, _hook = _cubins.get(_key), _knobs.launch_enter_hook
    if _cubin is None or (_hook and getattr(_hook, "calls", True)):
        return _self._miss(_cubins, _key, _grid, ({arguments},), _options)
    _self.fallback = None
    _cubin.launch(_grid, ({values},))
"""


def _wide(number: int) -> tuple[bool, ...]:
    """What Triton tells apart among integers that are negative or large."""
    return -(2**31) <= number < 0, number >= 2**63, not number & 15


class StaticLauncher:
    """Wraps a `@triton.jit` kernel, and is called like it: `launcher[grid](*args, **options)`.

    Triton compiles a variant of a kernel for each mix of dtypes, alignments and special integers.
    Each call works that mix out, so it gets the right variant, on the GPU that holds its tensors.
    What the driver alone cannot start goes to Triton's launcher, and `fallback` then says why.
    `options`, such as `num_warps`, apply to every launch that does not give them.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self.kernel, self.options = kernel, options
        self.fallback: str | None = None  # why the latest launch went to Triton, if it did
        self._launches: dict[tuple[Any, ...], Callable[..., None]] = {}  # by the arguments' types
        self._launch: Callable[..., None] = self._first_launch
        if names := sorted(options.keys() & getattr(kernel, "arg_names", ())):
            raise TypeError(f"{names[0]} is an argument of the kernel. Pass it with each launch.")

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return MethodType(self._launch, grid)  # as functools.partial, in half the time

    def _first_launch(self, grid: Grid, /, *args: Any, **options: Any) -> None:
        if type(self.kernel) is not triton.JITFunction:
            return self._fall_back("it is interpreted, or wrapped", grid, args, options)
        named = {name: options.pop(name) for name in self.kernel.arg_names if name in options}
        bound = self.kernel.signature.bind(*args, **named)
        bound.apply_defaults()
        self._retype(grid, tuple(bound.arguments.values()), options)

    def _retype(self, grid: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        if callable(grid):
            grid = grid(dict(zip(self.kernel.arg_names, args, strict=True)))
        passed = [a for a, p in zip(args, self.kernel.params, strict=True) if not p.is_constexpr]
        tensors = [arg for arg in passed if isinstance(arg, torch.Tensor)]
        if not tensors or not all(tensor.is_cuda for tensor in tensors):
            why = "it got no tensor, or one that is not on a GPU"
            return self._fall_back(why, grid, args, options)
        for arg in passed:
            if not isinstance(arg, torch.Tensor) and type(arg) not in SCALARS:
                return self._fall_back(f"it got a {type(arg).__name__}", grid, args, options)
        types = tuple(map(type, args))
        if types not in self._launches:
            self._launches[types] = self._write_launch(types)
        launch = self._launch = self._launches[types]
        launch(tuple(grid), *args, **options)

    def _write_launch(self, types: tuple[type, ...]) -> Callable[..., None]:
        scope: dict[str, Any] = {"_self": self, "_cubins": {}, "_wide": _wide}
        scope["_knobs"] = triton.knobs.runtime
        parameters, checks, key, values = [], ["type(_grid) is not tuple"], [], []
        for parameter, kind in zip(self.kernel.params, types, strict=True):
            name = parameter.name
            scope |= {f"_type_{name}": kind, f"_default_{name}": parameter.default}
            required = parameter.default is inspect.Parameter.empty
            parameters.append(name if required else f"{name}=_default_{name}")
            checks.append(f"type({name}) is not _type_{name}")
            if parameter.is_constexpr:
                key.append(name)
            elif issubclass(kind, torch.Tensor):
                key.append(TENSOR.format(name))
                values.append(f"_at_{name}")
            else:
                key += [INTEGER.format(name)] * (kind is int)
                values.append("0" if kind is type(None) else name)
        names = self.kernel.arg_names
        lists = {"parameters": parameters, "arguments": names, "key": key, "values": values}
        parts = {part: ", ".join(items) for part, items in lists.items()}
        exec(LAUNCH.format(other_types=" or ".join(checks), **parts), scope)
        return cast(Callable[..., None], scope["launch"])

    def _miss(
        self, cubins: dict[Any, Any], key: Any, grid: Any, args: Any, options: dict[str, Any]
    ) -> None:
        from gpulab.runtime.cubin import Cubin, Unsupported

        devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
        if any(device.type != "cuda" for device in devices):
            return self._retype(grid, args, options)
        if len(devices) > 1:
            raise ValueError(f"A kernel runs on one GPU, but its tensors are on {devices}.")
        if key in cubins:
            return self._fall_back("a launch hook is set", grid, args, options)
        with torch.cuda.device(device := devices.pop()):
            compiled = self.kernel.warmup(*args, grid=grid, **self.options | options)
        types = [compiled.src.signature[p.name] for p in self.kernel.params if not p.is_constexpr]
        try:
            cubins[key] = Cubin(compiled, types, device.index)
        except Unsupported as reason:
            return self._fall_back(str(reason), grid, args, options)
        self._retype(grid, args, options)

    def _fall_back(self, why: str, grid: Any, args: Any, options: dict[str, Any]) -> None:
        self.fallback = why
        on_gpu = (arg.get_device() for arg in args if getattr(arg, "is_cuda", False))
        with torch.cuda.device(next(on_gpu, -1)):  # Triton launches on the current device
            self.kernel[grid](*args, **self.options | options)
