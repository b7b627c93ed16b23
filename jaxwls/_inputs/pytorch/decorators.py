"""What each public function tells PyTorch's tracers. Without PyTorch, these add nothing."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from . import loading, programs

Function = TypeVar("Function", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)

containers: list[type] = []


def _disguised(wrapper: Any, fun: Function) -> Function:
    # `torch.compile` limits the recompilations of a code object, so no two functions may share one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=fun.__name__)
    return functools.update_wrapper(wrapper, fun)  # type: ignore[return-value]


def graph_break(fun: Function) -> Function:
    """`torch.compile` runs this function between two graphs, and does not look inside it."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if loading.calls is not None and loading.tracing.is_in_compiled_code():
            return loading.tracing.between_graphs(fun, args, kwargs)
        return fun(*args, **kwargs)

    return _disguised(wrapper, fun)


def graph_node(name: str, returns: type | None = None) -> Callable[[Function], Function]:
    """A trace holds this function as one node, which can be saved.

    The node stores `name` and the names of the arguments, so those must be the public ones. The
    function returns an array, a tuple of arrays, or the named tuple `returns`.
    """

    def decorate(fun: Function) -> Function:
        programs.PUBLIC[name] = fun
        parameters = inspect.signature(fun).parameters.values()
        positional = tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
        defaults = {p.name: p.default for p in parameters if type(p.default) is float}

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            calls, tracing = loading.calls, loading.tracing
            if calls is None:
                return fun(*args, **kwargs)
            if tracing.is_traced() and calls.can_store(positional, args, kwargs):
                arguments = dict(zip(positional, args, strict=False)) | kwargs
                results = calls.call_public(name, arguments, defaults)
                if returns is not None:
                    return returns(*results)
                return results[0] if len(results) == 1 else tuple(results)
            if tracing.is_in_compiled_code():
                return tracing.between_graphs(fun, args, kwargs)
            return fun(*args, **kwargs)

        return _disguised(wrapper, fun)

    return decorate


def container(cls: Class) -> Class:
    """`torch.func` takes and returns this JAX pytree as a pytree of its own."""
    containers.append(cls)
    return cls
