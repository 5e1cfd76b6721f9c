"""Certified problems and real batches, with default settings."""

import numpy as np
import pytest

from experiments import accuracy, reference, workloads

pytestmark = pytest.mark.skipif(reference.folder() is None, reason=reference.ABSENT)


@pytest.mark.core
def test_nist():
    runs = accuracy.nist_runs()
    assert len(runs) == 54
    assert not [run for run in runs if run.digits < 9]
    assert not [run for run in runs if run.stderr_digits < 6 and run.name != "Lanczos1"]
    assert np.mean([run.digits for run in runs]) >= 10.5


def test_hard_problems():
    solved = accuracy.hard_problems_solved()
    assert len(solved) == 14 and sum(solved.values()) >= 13, solved


@pytest.mark.core
@pytest.mark.parametrize(
    ("make", "compared", "share"),
    [(workloads.mri, 5000, 0.99), (workloads.dose_response, 500, 0.97)],
)
def test_real_batches(make, compared, share):
    assert make().fit().converged.mean() >= 0.995
    assert accuracy.against_scipy(make().sample(compared)) >= share
