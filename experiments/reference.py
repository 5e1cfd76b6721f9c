"""Reference problems and real batches, read from the folder that JAXREG_DATA names."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

ABSENT = "JAXREG_DATA does not name the folder of reference data"


def folder() -> Path | None:
    path = os.environ.get("JAXREG_DATA")
    return Path(path) if path and Path(path).is_dir() else None


class Curve(NamedTuple):
    model: Callable[[Any, Any], Any]
    x: np.ndarray
    y: np.ndarray
    facts: dict[str, Any]  # starts, certified values and the best known rss


def curves(file: str) -> dict[str, Curve]:
    """The problems of `nist/nonlinear.json` or `hard.json`, by name; none without the data."""
    root = folder()
    problems = json.loads((root / file).read_text()) if root else []
    return {
        p["name"]: Curve(_model(p["expr"]), np.array(p["x"]), np.array(p["y"]), p) for p in problems
    }


def _model(expression: str) -> Callable[[Any, Any], Any]:
    def model(b: Any, x: Any) -> Any:
        names = {name: getattr(jnp, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}
        names |= {f"b{i}": value for i, value in enumerate(b, 1)}
        names |= {"x": x} if x.ndim == 1 else {f"x{i}": row for i, row in enumerate(x, 1)}
        return eval(expression, names)

    return model


def digits(estimate: Any, certified: Any) -> float:
    """Correct digits of the worst entry, capped at the 11 that NIST certifies."""
    error = np.max(np.abs(np.asarray(estimate) / certified - 1))
    return float(-np.log10(max(error, 1e-11))) if np.isfinite(error) else 0.0


def batch(file: str) -> tuple[np.ndarray, np.ndarray]:
    """`x` and `y` of a real batch."""
    with np.load(Path(os.environ["JAXREG_DATA"], file)) as arrays:
        return arrays["x"], arrays["y"]
