"""From the text of a formula to its terms, each a tuple of Python expressions."""

import itertools
import keyword
import re
from collections.abc import Iterable
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token

MAX_COEFFICIENTS = 2000

Term = tuple[str, ...]  # the intercept is the empty one

_ONE_PART = "Formulas of several parts, and random effects, are not supported."
_PARSER = DefaultFormulaParser()
_LEXEMES = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]+)`|\^""")
_QUOTED = re.compile(r"_quoted_([0-9a-f]*)_")


def quote(name: str) -> str:
    """An identifier for any column name. formulaic's own stand-ins can collide."""
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_plain else f"_quoted_{name.encode().hex()}_"


def unquote(code: str, mark: str = "") -> str:
    return _QUOTED.sub(lambda match: mark + bytes.fromhex(match[1]).decode() + mark, code)


def label_of(*codes: str) -> str:
    """formulaic's spelling of a term, with backticks only inside expressions."""
    return ":".join(unquote(code, "" if code.isidentifier() else "`") for code in codes)


def is_offset(code: str) -> bool:
    return code.startswith("offset(")


def too_many(label: str) -> ValueError:
    return ValueError(
        f"The term {label} takes the formula past the limit of {MAX_COEFFICIENTS:,} coefficients. "
        "Drop it or merge rare levels; if it holds numbers stored as text, convert them."
    )


def parse(text: str) -> tuple[str, Any]:
    """The response, and the syntax tree of the right side."""
    if not isinstance(text, str):
        raise TypeError(f"formula must be a string such as 'y ~ x', not a {type(text).__name__}.")
    # Python would read ^ as exclusive or, and bind it more loosely than +.
    plain = _LEXEMES.sub(lambda m: m[1] or (f" {quote(m[2])} " if m[2] else "**"), text)
    try:
        tree: Any = _PARSER.get_ast(plain)
    except (FormulaicError, SyntaxError) as error:
        cause = unquote(str(error).splitlines()[0], "`")
        hint = f" {_ONE_PART}" if "`|`" in cause else ""
        raise ValueError(f"The formula {text!r} has a syntax error: {cause}{hint}") from None
    if text.rstrip().endswith("~"):
        raise ValueError(f"The formula {text!r} has no right side. For a mean alone write 'y ~ 1'.")
    if not isinstance(tree, ASTNode) or tree.operator.symbol != "~" or len([*tree.args]) != 2:
        raise ValueError(f"The formula {text!r} has no response. Write it as 'y ~ x'.")
    left, right = tree.args
    if isinstance(left, ASTNode) or left.token.startswith("cbind("):
        raise ValueError(
            f"The formula {text!r} must have one response, not several. Put arithmetic inside "
            "I(...). For binomial counts give a proportion, with the trials as weights=."
        )
    return _code(left), right


def expand(tree: Any, others: list[str], removed: list[Term]) -> list[Term]:
    """The terms, simplest first. `others` is what `.` means; `removed` collects what `-` drops.

    formulaic's own expansion lets x^2 pass as x, and takes exponential time over a large power.
    """

    def walk(node: Any, is_outermost: bool = False) -> list[Term]:
        steps = []  # a long sum leans left, and would exhaust the stack
        while isinstance(node, ASTNode) and (operands := list(node.args)):
            steps.append((node.operator.symbol, operands[-1]))
            node = operands[0] if len(operands) == 2 else None
        if isinstance(node, ASTNode):
            terms: list[Term] = [(quote(name),) for name in others]
        else:
            terms = [] if node is None else [()] if node.token == "1" else [(_code(node),)]
        added: list[Term] = []
        for symbol, operand in reversed(steps):
            if symbol == "+":
                added += walk(operand)
                continue
            terms, added = _distinct(terms + added), []
            if symbol == "-":
                dropped = walk(operand)
                if () in dropped and not is_outermost:
                    raise ValueError("To drop the intercept, write - 1 outside all parentheses.")
                removed.extend(dropped)
                unwanted = set(map(frozenset, dropped))
                terms = [term for term in terms if frozenset(term) not in unwanted]
            elif symbol == "**":
                terms = _power(terms, operand)
            else:
                terms = _combine(symbol, terms, walk(operand))
        return _distinct(terms + added)

    terms = sorted(walk(tree, is_outermost=True), key=len)
    for term in [term for term in terms if len(term) > 1] + removed:
        if any(map(is_offset, term)):
            raise ValueError(
                f"An offset can only be added, so {label_of(*term)} cannot be part of an "
                "interaction or be subtracted. Put the arithmetic inside offset(...)."
            )
    return terms


def _code(token: Token) -> str:
    if token.kind is Token.Kind.VALUE:
        raise ValueError(
            f"{token.token} is not a term. Put arithmetic inside I(...), and the name of a "
            "column between backticks."
        )
    return quote(token.token) if token.kind is Token.Kind.NAME else token.token


def _distinct(terms: Iterable[Term]) -> list[Term]:
    found: dict[frozenset[str], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
        if len(found) > 2 * MAX_COEFFICIENTS:  # with room for terms that are subtracted later
            raise too_many(label_of(*term))
    return list(found.values())


def _combine(symbol: str, left: list[Term], right: list[Term]) -> list[Term]:
    if symbol == "in":
        raise ValueError(
            "%in% differs between R and Python. Write x:g, or g/x to add g's own term."
        )
    if symbol == "/":
        return _distinct(left + [sum(left, ()) + term for term in right])
    if symbol not in ("*", ":"):
        raise ValueError(f"The formula cannot use {symbol!r}. {_ONE_PART}")
    products = (one + other for one in left for other in right)
    return _distinct(itertools.chain(left + right if symbol == "*" else [], products))


def _power(base: list[Term], exponent: Any) -> list[Term]:
    text = getattr(exponent, "token", "...")
    if len(base) == 1 or not text.isdecimal():
        label = " + ".join(label_of(*term) for term in base)
        raise ValueError(
            "In a formula ^ and ** make the interactions of a sum of terms, up to a whole order. "
            f"For a power write I({label if len(base) == 1 else f'({label})'}**{text})."
        )
    terms = base
    for _ in range(min(int(text), len(base)) - 1):
        terms = _combine(":", terms, base)
    return terms
