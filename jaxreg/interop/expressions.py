"""The Python expression of one factor: its names, and its transforms with their state."""

import ast
import builtins
import copy
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jaxreg.interop.table import Table, close_matches, length_of
from jaxreg.interop.terms import MAX_COEFFICIENTS, is_offset, label_of, quote, too_many, unquote


class Categories(NamedTuple):
    """What C(...) gives in a formula."""

    values: Any
    contrasts: Any = None
    levels: Any = None


_FUNCTIONS: dict[str, Any] = {
    **vars(builtins),
    **{name: value for name, value in TRANSFORMS.items() if name not in ("lag", "hashed", "Q")},
    **{name: getattr(np, name) for name in ("sqrt", "sin", "cos", "tan", "log1p", "expm1")},
    "exp10": lambda x: 10.0**x,  # formulaic's is x**10
    "C": Categories,
}
_BASES = [TRANSFORMS[name] for name in ("poly", "bs", "cr", "cc")]


class Expression:
    """An expression bound to the caller's constants and functions, but to no data."""

    def __init__(self, code: str, table: Table, context: Mapping[str, Any]) -> None:
        self.label = label_of(code)
        self.variables: list[str] = []  # what has a value in each row
        self.constants: dict[str, Any] = {}
        self.modules: dict[str, str] = {}  # by name, since a module cannot be pickled
        self.states: dict[int, dict[str, Any]] = {}
        self.is_column = code.isidentifier()
        if self.is_column:
            self.source = self._bind(unquote(code), "column", table, context)
        else:
            tree = ast.parse(code.removeprefix("offset") if is_offset(code) else code, mode="eval")
            self.source = ast.unparse(self._rewrite(tree, "value", table, context, _bound(tree)))

    def _rewrite(self, node: Any, role: str, table: Table, context: Any, bound: set[str]) -> Any:
        """Bind the names, and send calls through `_call` and arithmetic through `_number`."""
        match node:
            case ast.Call(func=ast.Name("Q"), args=[ast.Constant(str(name))]):
                node = ast.Name(quote(name))
            case ast.Attribute() if role != "function" and ast.unparse(node) in table.keys:
                node = ast.Name(quote(ast.unparse(node)))  # R's Sepal.Length
            case ast.Attribute(value=ast.Name("np" | "contr")) if role == "function":
                node.value = self._rewrite(node.value, "module", table, context, bound)
                return node
        if isinstance(node, ast.Name) and node.id not in bound:
            return ast.Name(self._bind(unquote(node.id), role, table, context))
        if not isinstance(node, ast.AST):
            return node
        is_marked = isinstance(node, ast.Call) and ast.unparse(node.func) == "C"
        if isinstance(node, ast.keyword) and node.arg in ("knots", "levels", "contrasts"):
            role = "setting"
        for field, child in ast.iter_fields(node):
            own = "function" if field == "func" else "setting" if role == "setting" else "value"
            if isinstance(child, list):
                roles = ["label", "setting"] if is_marked and field == "args" else []
                child = [
                    self._rewrite(item, item_role, table, context, bound)
                    for item, item_role in zip(child, roles + [own] * len(child), strict=False)
                ]
            else:
                child = self._rewrite(child, own, table, context, bound)
            setattr(node, field, child)
        if isinstance(node, ast.Call):
            self.states[key := len(self.states)] = {}
            arguments = [ast.Constant(key), node.func, *node.args]
            return ast.Call(ast.Name("_call"), arguments, node.keywords)
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.BitAnd | ast.BitOr):
            node.left = ast.Call(ast.Name("_number"), [node.left], [])
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            node.operand = ast.Call(ast.Name("_number"), [node.operand], [])
        return node

    def _bind(self, name: str, role: str, table: Table, context: Mapping[str, Any]) -> str:
        """Find what a name means, and return the code that reads it.

        The `role` is a whole factor ("column"), the first argument of C ("label"), knots and the
        like ("setting"), a "function", the "module" of one, or any other "value".
        """
        value = context.get(name)
        has_rows = role != "setting" and length_of(value) == table.length
        if role not in ("function", "module") and (name in table.keys or has_rows):
            self.variables += [name] * (name not in self.variables)
            return f"_{'labels' if role in ('label', 'column') else 'values'}({name!r})"
        if role == "column" and length_of(value) is not None:
            table.adopt(value, name)  # raises, with both lengths
        if role != "column" and name in context and (role != "function" or callable(value)):
            if isinstance(value, ModuleType):
                self.modules[quote(name)] = value.__name__
            else:
                self.constants[quote(name)] = value if callable(value) else copy.copy(value)
        elif role == "function" and name == "lag":
            raise ValueError("lag() would skip over dropped rows. Add a shifted column instead.")
        elif role == "column" or name not in _FUNCTIONS:
            is_call = role == "function"
            known = [key for key in _FUNCTIONS if key not in vars(builtins)]
            raise ValueError(
                f"The formula names {name!r}, which is not a "
                + ("known function." if is_call else "column of the table.")
                + close_matches(name, known if is_call else table.keys)
            )
        return quote(name)

    def evaluate(self, data: Mapping[str, Any], rows: Any, *, is_strict: bool = True) -> Any:
        """The value on `rows`. Transforms learn their state from the first evaluation."""

        def labels(name: str) -> Any:
            if data[name].ndim > 1:
                return data[name][rows]
            column = data[name].iloc[rows].reset_index(drop=True)
            return column.astype(bool) if column.dtype == "boolean" else column

        def values(name: str) -> Any:
            column = labels(name)
            return column.astype(np.float64) if column.dtype.kind in "iuf" else column

        def call(key: int, function: Any, /, *args: Any, **options: Any) -> Any:
            if getattr(function, "__is_stateful_transform__", False):
                return _transform(function, args, options, self.states[key], is_strict)
            if isinstance(function, np.ufunc) and "d" * function.nin + "->d" in function.types:
                args = tuple(map(_number, args))  # or NumPy would take booleans to float16
            if str(getattr(function, "__module__", "")).startswith("jax."):
                arrays = (arg.to_numpy() if isinstance(arg, pd.Series) else arg for arg in args)
                return np.asarray(function(*arrays, **options))
            return function(*args, **options)

        modules = {name: importlib.import_module(path) for name, path in self.modules.items()}
        own = {"_labels": labels, "_values": values, "_call": call, "_number": _number}
        try:
            with np.errstate(all="ignore"), jax.enable_x64(True):
                return eval(self.source, _FUNCTIONS | self.constants | modules | own)
        except Exception as error:  # the user's code may raise anything
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"The term {self.label} cannot be computed: {error}") from error


def _bound(tree: ast.AST) -> set[str]:
    """The names that lambdas and comprehensions define."""
    nodes = list(ast.walk(tree))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}


def _number(value: Any) -> Any:
    """Booleans as 0 and 1, since in a column True + True is True and -True is False."""
    is_boolean = getattr(getattr(value, "dtype", None), "kind", None) == "b"
    return value.astype(np.float64) if is_boolean else value


def _transform(function: Any, args: Any, options: Any, state: Any, is_strict: bool) -> Any:
    """Call a stateful transform. Unless strict, a spline gives NaN where it would raise."""
    x, *rest = args
    if function in _BASES and not state:
        size = options.get("df", rest[0] if rest else options.get("degree", 1)) or 1
        if size > MAX_COEFFICIENTS:
            raise too_many(f"of {size:,} columns")
        is_orthogonal = function is TRANSFORMS["poly"] and not options.get("raw", any(rest[1:]))
        if is_orthogonal and size >= len(pd.unique(np.asarray(x))):
            raise ValueError("its degree must be less than the number of distinct values.")
    default = "raise" if function is TRANSFORMS["bs"] else None
    if is_strict or options.get("extrapolation", default) != "raise":
        return function(_number(x), *rest, **options, _state=state)
    basis = function(x, *rest, **options | {"extrapolation": "clip"}, _state=state)
    is_inside = (x >= state["lower_bound"]) & (x <= state["upper_bound"])
    return {key: np.where(is_inside, column, np.nan) for key, column in basis.items()}
