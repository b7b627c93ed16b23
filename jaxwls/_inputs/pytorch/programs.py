"""The text that tells the operator what to run. Exported programs store it.

It is a call and then its steps, such as `solve(X, y, w, intercept=True); vmap((1, 2))`. The call's
bare names are the arguments that the operator's tensors stand for, in order. The text has Python's
syntax, but is only parsed: names are looked up in tables, and values must be literals.
"""

import ast
import dataclasses
import functools
import secrets
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array, lax

from ..._jax import backends
from ..._jax.records import PyTree
from . import steps
from .steps import Flat, Keep, Step

PUBLIC: dict[str, Callable[..., PyTree]] = {}  # the functions that a saved program may name


@dataclasses.dataclass(frozen=True)
class PublicCall:
    """A call of a public function, which means the same in every process."""

    name: str
    arrays: tuple[str, ...]
    options: tuple[tuple[str, object], ...]

    def __call__(self, *arrays: Array) -> PyTree:
        arguments = dict(zip(self.arrays, arrays, strict=True))
        return PUBLIC[self.name](**arguments, **dict(self.options))


class LocalCall(NamedTuple):
    """A call of an entry point. Its trees and options are private, so its text is only a key."""

    entry: Callable[..., PyTree]
    tree: jax.tree_util.PyTreeDef
    static: tuple[tuple[str, object], ...]
    floats: tuple[int, ...]  # the leaves that were Python's floats, and so are weakly typed
    portable: bool

    def __call__(self, *arrays: Array) -> PyTree:
        leaves = [lax.full_like(0.0, a) if i in self.floats else a for i, a in enumerate(arrays)]
        with backends.portable_only(self.portable):
            return self.entry(*self.tree.unflatten(leaves), **dict(self.static))


class Program(NamedTuple):
    call: PublicCall | LocalCall
    steps: tuple[Step, ...]

    def flat(self) -> Flat:
        fun: Flat = lambda *arrays: jax.tree.leaves(self.call(*arrays))  # noqa: E731
        for step in self.steps:
            fun = functools.partial(step.apply, fun)
        return fun

    def ends_with(self, kind: type) -> bool:
        return bool(self.steps) and isinstance(self.steps[-1], kind)


_local_calls: dict[str, LocalCall] = {}


@functools.cache
def local_text(call: LocalCall) -> str:
    key = secrets.token_hex(8)  # so that no other process mistakes it for one of its own
    _local_calls[key] = call
    return f"local({key!r})"


def public_text(name: str, arrays: list[str], options: dict[str, object]) -> str:
    arguments = arrays + [f"{option}={value!r}" for option, value in options.items()]
    return f"{name}({', '.join(arguments)})"


def _step_text(step: Step) -> str:
    return f"{step.name}({', '.join(map(repr, dataclasses.astuple(step)))})"


@functools.cache
def extended(text: str, *more: Step) -> str:
    return "; ".join([text, *map(_step_text, more)])


@functools.cache
def differentiated(text: str, *more: Step) -> str:
    """A derivative has no use for the ticket of a `Keep`, which is the last result."""
    others = [step for step in parse(text).steps if not isinstance(step, Keep)]
    return extended(ast.unparse(_calls(text)[0]), *others, *more)


def _calls(text: str) -> list[ast.Call]:
    values = [getattr(statement, "value", None) for statement in ast.parse(text).body]
    calls = [value for value in values if isinstance(value, ast.Call)]
    if not calls or len(calls) < len(values):
        raise SyntaxError("expected calls")
    return calls


def _call(node: ast.Call) -> PublicCall | LocalCall:
    name = ast.unparse(node.func)
    if name == "local":
        if (call := _local_calls.get(ast.literal_eval(node.args[0]))) is None:
            raise RuntimeError(
                "this program was traced in another process, from a call of jaxwls that cannot be "
                "saved, such as one that makes a Fit or a Stream. These can be: "
                f"{', '.join(sorted(PUBLIC))}"
            )
        return call
    if name not in PUBLIC:
        raise KeyError(name)
    options = tuple((str(k.arg), ast.literal_eval(k.value)) for k in node.keywords)
    return PublicCall(name, tuple(map(ast.unparse, node.args)), options)


def _step(node: ast.Call) -> Step:
    return steps.BY_NAME[ast.unparse(node.func)](*map(ast.literal_eval, node.args))


@functools.cache
def parse(text: str) -> Program:
    try:
        first, *rest = _calls(text)
        return Program(_call(first), tuple(map(_step, rest)))
    except (SyntaxError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"this version of jaxwls cannot read the program {text!r}; it may be from a later one"
        ) from error
