import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxreg
from jaxreg import Status, each
from tests.curves import DECAY, LINE, T, X, Y, close, decay, decays, flat, least_squares_line, line


@pytest.mark.core
def test_every_figure_has_the_batch_axes_in_front():
    y = decays((2, 3))
    fits = jaxreg.fit_batch(decay, T, y, DECAY, tol=1e-8)
    one = jaxreg.fit(decay, T, y[1, 2], DECAY)
    assert (fits.shape, len(fits), fits[1].shape, fits[:, 0].shape) == ((2, 3), 2, (3,), (2,))
    names = "cov rss scale loglik aic bic r2 dof edf n_obs n_dropped converged fitted residuals"
    for name in names.split():
        close(getattr(fits, name)[1, 2], getattr(one, name), atol=1e-9)
        close(getattr(fits[1, 2], name), getattr(one, name), atol=1e-9)
    close(fits.band(T, "prediction")[1][1, 2], one.band(T, "prediction")[1])
    close(fits.derive(lambda p: 1 / p["k"])[1][1, 2], one.derive(lambda p: 1 / p["k"])[1])
    close(fits[fits.rss == fits.rss[1, 2]].fitted, one.fitted[None])


@pytest.mark.core
def test_one_bad_dataset_costs_the_others_nothing():
    y, sigma = decays((8,)), np.ones((8, 24))
    clean = jaxreg.fit_batch(decay, T, y, DECAY, sigma=sigma)
    y[1], y[2, 3], sigma[3, 0], y[4] = np.nan, np.inf, -1, 1e200
    y[5] = 3 - T  # a straight line is a decay only in the limit
    fits = jaxreg.fit_batch(decay, T, y, DECAY, sigma=sigma)
    assert list(fits.status[1:6]) == [Status.NO_DATA, *[Status.BAD_DATA] * 3, Status.UNBOUNDED]
    assert np.isnan(flat(fits.params)[1:6]).all() and np.isfinite(flat(fits.last_params)[5]).all()
    close(flat(fits.params)[[0, 6, 7]], flat(clean.params)[[0, 6, 7]], 0)
    assert np.isnan(fits.predict(T)[1:6]).all() and np.isnan(fits.r2[1:6]).all()
    for phrase in ("3 of 7 converged", "3 ended as BAD_DATA", "1 skipped as NO_DATA"):
        assert phrase in str(fits)


def test_a_batch_in_which_nothing_converges_still_reports():
    fits = jaxreg.fit_batch(decay, T, decays((3,)), DECAY, max_iter=1)
    assert (fits.status == Status.MAX_ITER).all() and (fits.n_iter == 1).all()
    assert "0 of 3 converged" in str(fits) and "max_iter" in fits.message[0]


def test_each_gives_a_dataset_its_own_x_start_bounds_and_fixed_value():
    x = X + np.arange(3)[:, None]
    fits = jaxreg.fit_batch(
        lambda p, x: line(p, x) + p["c"],
        each(x),
        1 + 2 * x,
        {"a": each([0, 1, 2]), "b": 1.0, "c": 0.0},
        bounds={"b": (0, each([1.5, 5, 5]))},
        fixed={"c": each([0, 0, 1])},
    )
    close(fits.params, [[2.25, 1.5, 0], [1, 2, 0], [0, 2, 1]], 1e-4, 1e-9)
    close(fits.predict(each(x)), fits.fitted)


def test_a_square_batch_is_not_confused_with_its_observations():
    y = np.arange(1, 7)[:, None] * Y
    slopes = jaxreg.fit_batch(line, X, y, LINE, weights=X + 1, tol=1e-8).params["b"]
    close(slopes, np.arange(1, 7) * least_squares_line(X, Y, X + 1)[0][1])
    errors = jaxreg.fit_batch(line, X, y, LINE, sigma=(X + 1)[:, None]).stderr["b"]
    close(errors, (X + 1) / np.sqrt(17.5))


def test_a_stack_of_images():
    grid = np.indices((5, 7), float)

    def spot(p, grid):
        return p["h"] * jnp.exp(-((grid[0] - p["at"][0]) ** 2 + (grid[1] - p["at"][1]) ** 2) / 3)

    centres = np.random.default_rng(0).uniform(2, 3, (2, 2, 2))
    y = 9 * np.exp(-((grid - centres[..., None, None]) ** 2).sum(2) / 3)
    y[0, 0, 1, 1] = np.nan
    for x in (grid, tuple(grid)):
        fits = jaxreg.fit_batch(spot, x, y, {"h": 5.0, "at": np.array([2.0, 3.0])})
        close(fits.params["at"], centres)
        assert fits.fitted.shape == y.shape and fits.n_dropped.tolist() == [[1, 0], [0, 0]]


def test_a_transposed_memory_mapped_stack(tmp_path):
    y = decays((3, 4))
    np.save(tmp_path / "stack.npy", np.moveaxis(y, -1, 0))
    mapped = np.moveaxis(np.load(tmp_path / "stack.npy", mmap_mode="r"), 0, -1)
    fits = jaxreg.fit_batch(decay, T, mapped, DECAY)
    close(fits.params, jaxreg.fit_batch(decay, T, y, DECAY).params, 0)


@pytest.fixture
def wells():
    rng = np.random.default_rng(0)
    well = rng.permutation(np.repeat(["b", "c", "a"], [5, 40, 9]))
    x = rng.uniform(0, 5, len(well))
    y = rng.normal(1 + x * (1 + (well == "b") + 2 * (well == "c")), 0.1)
    return {"well": well, "plate": (x > 2.5) * 1, "x": x, "y": y, "w": rng.uniform(1, 2, len(x))}


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pl.DataFrame])
def test_by_fits_each_label_in_sorted_order(wells, table):
    t = table(wells)
    fits = jaxreg.fit_batch(line, t["x"], t["y"], LINE, by=t["well"], weights=t["w"], tol=1e-8)
    assert list(fits.labels) == ["a", "b", "c"] and list(fits.n_obs) == [9, 5, 40]
    assert not fits.n_dropped.any()
    for label, fit in zip(fits.labels, fits, strict=True):
        rows = wells["well"] == label
        close(fit.params, least_squares_line(*(wells[name][rows] for name in "xyw"))[0])
        close(fits.fitted[rows], line(fit.params, wells["x"][rows]))
        close(fit.residuals, fits.residuals[rows])


def test_by_several_columns_names_them_in_the_table(wells):
    t = pd.DataFrame(wells)
    frame = jaxreg.fit_batch(lambda p, x: p, t.x, t.y, 0.0, by=t[["well", "plate"]]).to_frame()
    close(frame.set_index(["well", "plate"]).estimate, t.groupby(["well", "plate"]).y.mean(), 1e-3)


def test_by_matches_each_by_label(wells):
    t, held = pd.DataFrame(wells), pd.Series({"c": 3.0, "a": 1.0, "z": 0.0, "b": 2.0})
    fits = jaxreg.fit_batch(line, t.x, t.y, LINE, by=t.well, fixed={"b": each(held)})
    close(fits.params["b"], [1, 2, 3])
    with pytest.raises(ValueError, match="no entry for the label"):
        jaxreg.fit_batch(line, t.x, t.y, LINE, by=t.well, fixed={"b": each(held.drop("a"))})


def test_by_shows_a_model_that_mixes_rows_each_dataset_whole(wells):
    t = pd.DataFrame(wells)
    fits = jaxreg.fit_batch(lambda p, x: line(p, x - x.mean()), t.x, t.y, LINE, by=t.well, tol=1e-8)
    close(fits.params["a"], t.groupby("well").y.mean())


def test_a_wide_table_labels_its_datasets():
    y = pd.DataFrame([Y, 2 * Y], index=pd.Index(["p53", "myc"], name="gene"))
    frame = jaxreg.fit_batch(line, X, y, LINE).to_frame()
    assert list(frame.gene) == ["p53", "p53", "myc", "myc"]


def test_progress_goes_to_standard_error_only_when_wanted(capsys):
    y = decays((300,))
    jaxreg.fit_batch(decay, T, y, DECAY)
    assert capsys.readouterr() == ("", "")
    jaxreg.fit_batch(decay, T, y, DECAY, progress=True)
    out, err = capsys.readouterr()
    assert not out and "300/300" in err


def test_host_memory_beyond_input_and_output_does_not_grow():
    def working_bytes(count):
        y = (1000 * decays((count,))).astype(np.uint16)
        tracemalloc.start()
        fits = jaxreg.fit_batch(decay, T, y, DECAY | {"a": 1000.0})
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert fits.converged.all()
        return peak - kept

    working_bytes(1000)
    assert working_bytes(1_000_000) < working_bytes(100_000) + 2**23
