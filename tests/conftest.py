import pytest

import jaxreg
from tests.curves import in_batch


@pytest.fixture(params=[jaxreg.fit, in_batch], ids=["alone", "batch"])
def solve(request):
    """Runs a test through both entry points."""
    return request.param
