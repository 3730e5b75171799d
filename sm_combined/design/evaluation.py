"""Evaluate an expression of a formula on a table, and note whether it can pool the rows.

The tree is walked here, not by an engine, so that an expression means the same under both engines
and in every part of a formula.
"""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from sm_combined.design import r_functions as r
from sm_combined.design.engines import engine_names, is_stateful, learn_stateful, spline_options
from sm_combined.design.format_1 import has_old_rules, old_names
from sm_combined.design.r_syntax import parse
from sm_combined.design.transforms import TRANSFORMS, Transform, require_count

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_RELATIONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# Python's own operators, which only the rules of saved format 1 can reach.
_BITWISE: dict[type, Callable[..., Any]] = {
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Invert: operator.invert,
}
# Of formulaic's functions, lag() is not R's, and exp10() raises its argument to the tenth power.
_LEFT_OUT = ("lag", "exp10")

#: For each call of a transform: the function that it learned, and how many columns that takes.
Memory = dict[ast.Call, tuple[Transform, int]]


class Reach(IntEnum):
    """Which rows the value in a row depends on."""

    OWN_ROW = 0
    UNKNOWN = 1  # there is a function or a method that we cannot see into
    OTHER_ROWS = 2


class Evaluation:
    """One evaluation. Transforms that are not yet in ``memory`` learn from this table."""

    def __init__(
        self, table: pd.DataFrame, context: Mapping[str, Any], engine: str, memory: Memory
    ) -> None:
        self.reach = Reach.OWN_ROW
        self._table = table
        self._engine = engine
        self._memory = memory
        self._as_python = has_old_rules(context)
        self._context = {**old_names(engine), **context} if self._as_python else context

    def run(self, text: str) -> Any:
        """The value of an expression."""
        with np.errstate(all="ignore"):
            return self._value(parse(text, self._as_python))

    def _uses_columns(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            return node.func.id == "Q" or any(map(self._uses_columns, node.args + node.keywords))
        if isinstance(node, ast.Name):
            return node.id in self._table
        return any(map(self._uses_columns, ast.iter_child_nodes(node)))

    def _is_per_row(self, value: Any) -> bool:
        is_array = isinstance(value, np.ndarray | pd.Series | pd.DataFrame)
        return is_array and value.shape[:1] == (len(self._table),)

    def _note(self, reach: Reach, node: ast.expr, value: Any) -> Any:
        if self._uses_columns(node):
            is_summary = isinstance(value, float | np.number)  # as x.mean() is
            self.reach = max(self.reach, Reach.OTHER_ROWS if is_summary else reach)
        elif self._is_per_row(value):  # it comes from outside the table
            self.reach = max(self.reach, Reach.UNKNOWN)
        return value

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._table:
                return self._table[name]
            case ast.Name(name):
                return self._note(Reach.OWN_ROW, node, self._outside(name))
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC | _BITWISE:
                return self._arithmetic(type(op), self._value(left), self._value(right))
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand) if not self._as_python:
                return r.negate(self._value(operand))
            case ast.UnaryOp(op, operand) if not isinstance(op, ast.Not):
                return self._arithmetic(type(op), self._value(operand))
            case ast.BoolOp(op, operands):
                combine = operator.and_ if isinstance(op, ast.And) else operator.or_
                return reduce(combine, (r.as_logical(self._value(x)) for x in operands))
            case ast.Compare(left, [op], [right]) if type(op) in _RELATIONS:
                sides = (self._value(left), self._value(right))
                relation = _RELATIONS[type(op)]
                return relation(*sides) if self._as_python else r.compare(relation, *sides)
            case ast.Compare() if not self._as_python:
                raise TypeError("write a range as a < x & x < b, and a choice as x %in% c(a, b)")
        return self._note(Reach.UNKNOWN, node, self._python_value(node))

    def _python_value(self, node: ast.expr) -> Any:
        """The syntax that only Python has."""
        match node:
            case ast.Attribute(owner, name):
                return getattr(self._value(owner), name)
            case ast.List(items) | ast.Tuple(items):
                values = [self._value(item) for item in items]
                return values if isinstance(node, ast.List) else tuple(values)
            case ast.Subscript(owner, key):
                whole, position = self._value(owner), self._value(key)
                is_counted = isinstance(position, int | slice) and self._uses_columns(owner)
                if is_counted and isinstance(whole, pd.Series | np.ndarray) and not self._as_python:
                    raise TypeError(
                        "R counts rows from 1 and Python from 0. Write the value itself"
                    )
                return whole[position]
            case ast.Slice(lower, upper, step):
                return slice(*(end and self._value(end) for end in (lower, upper, step)))
        scope = {"np": np, **r.CONSTANTS, **r.ROW_WISE, **self._context, **self._table}
        scope["Q"] = self._table.__getitem__
        return eval(compile(ast.Expression(node), "<formula>", "eval"), scope)

    def _arithmetic(self, kind: type, *operands: Any) -> Any:
        if self._as_python:
            return (_ARITHMETIC | _BITWISE)[kind](*operands)
        convert = r.as_floats if kind is ast.Pow else r.as_number  # whole numbers would overflow
        return _ARITHMETIC[kind](*map(convert, operands))

    def _outside(self, name: str) -> Any:
        for names in (self._context, {"np": np}, r.CONSTANTS):
            if name in names:
                return names[name]
        return self._function(name)

    def _function(self, name: str) -> Any:
        """As in R, the caller's function comes first, and a value of that name is passed over."""
        if callable(self._context.get(name)):
            return self._context[name]
        for names in (r.ROW_WISE, r.POOLING, TRANSFORMS):
            if name in names:
                return names[name]
        for names in (engine_names(self._engine), vars(builtins)):
            if name in names and name not in _LEFT_OUT:
                return names[name]
        remedy = r.REMEDIES.get(name, "Compute the column before the fit, or define the function.")
        shown = name.replace("_", ".", 1) if name.startswith(("as_", "is_")) else name
        raise NameError(f"there is no function {shown}() in formulas. {remedy}")

    def _call(self, node: ast.Call) -> Any:
        if node in self._memory:
            transform, count = self._memory[node]
            return transform(*map(self._value, self._arguments(node)[0][:count]))
        match node:
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return self._table[name] if name in self._table else self._context[name]
            case ast.Call(ast.Attribute(ast.Name("contr"), name), [ast.Constant(int()), *_]):
                if not self._as_python:  # R's argument is the number of levels; formulaic's is not
                    raise TypeError(f"write contr.{name} without a number, or use relevel()")
        is_named = isinstance(node.func, ast.Name)
        function = self._function(node.func.id) if is_named else self._value(node.func)  # type: ignore[attr-defined]
        if function in TRANSFORMS.values() or is_stateful(function):
            return self._learn(node, function)
        values = [self._value(argument) for argument in node.args]
        named = {str(keyword.arg): self._value(keyword.value) for keyword in node.keywords}
        if isinstance(function, np.ufunc) and len(values) > function.nin and not self._as_python:
            raise TypeError(f"{function.__name__}() would overwrite its last argument")
        reach = _reach_of(function)
        value = function(*values, **named)
        if reach == Reach.UNKNOWN and not self._as_python:
            owner = getattr(function, "__self__", None)
            value = r.scores_as_numbers(value, [owner, *values, *named.values()])
        return self._note(reach, node, value)

    @staticmethod
    def _arguments(node: ast.Call) -> tuple[list[ast.expr], dict[str, ast.expr]]:
        """The positional and the named arguments of a transform, whose column is called x."""
        named = {str(keyword.arg): keyword.value for keyword in node.keywords}
        first = [named.pop("x")] if "x" in named else []
        return first + node.args, named

    def _learn(self, node: ast.Call, function: Any) -> Any:
        """Options are evaluated once, on the fitted rows, so they may pool those rows."""
        positional, keywords = self._arguments(node)
        if not positional:
            raise TypeError("it needs a column")
        columns = [self._value(positional[0])]
        options: list[Any] = []
        for argument in positional[1:]:
            reach = self.reach
            value = self._value(argument)
            if is_stateful(function) and not options and self._is_per_row(value):
                columns.append(value)  # as in te(cr(x), cr(z))
            else:
                options.append(value)
                self.reach = reach
        reach = self.reach
        named = {name: self._value(argument) for name, argument in keywords.items()}
        self.reach = reach
        if is_stateful(function) and named.get("df") is not None and not self._as_python:
            require_count("df", named["df"], 1)  # the engines would allocate by its square
        if not is_stateful(function):
            transform = function(*columns, *options, **named)
        elif function is engine_names(self._engine)["bs"] and not self._as_python:
            transform = learn_stateful(function, columns, [], spline_options(options, named))
        else:
            transform = learn_stateful(function, columns, options, named)
        self._memory[node] = (transform, len(columns))
        return transform(*columns)


def _reach_of(function: Any) -> Reach:
    is_elementwise = isinstance(function, np.ufunc) and function.signature is None
    if is_elementwise or function in r.ROW_WISE.values():
        return Reach.OWN_ROW
    return Reach.OTHER_ROWS if function in r.POOLING.values() else Reach.UNKNOWN


def failure(task: str, error: Exception) -> str:
    """The message for an expression that raised an error."""
    cause = str(getattr(error, "message", error)).removesuffix(".")
    return f"Cannot {task}: {cause}."
