"""`jax.jit`, with a limit on the compiled programs that are kept.

Each takes about 200 of the 65,530 memory mappings that Linux allows a process, and JAX would keep
thousands. Past the limit the compiler crashes.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

MOST_PROGRAMS = 160

_functions: list[Any] = []
_programs: list[str] = []
_problems: set[Hashable] = set()


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def counted(*args: Any, **static: Any) -> Any:
            _programs.append(function.__name__)  # this runs only for a new program
            return function(*args, **static)

        _functions.append(jax.jit(counted, **options))
        return _functions[-1]

    return decorate


def make_room(problem: Hashable) -> None:
    """Only a new problem drops the others, so that repeating a fit never compiles again."""
    if problem not in _problems and len(_programs) > MOST_PROGRAMS:
        for kept in (_programs, _problems):
            kept.clear()
        for function in _functions:
            function.clear_cache()
    _problems.add(problem)
