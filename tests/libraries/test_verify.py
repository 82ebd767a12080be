"""`verify` on each library's own module and loader."""

import pytest

from lightning_lockstep import verify
from tests.libraries.models import LIBRARIES, job


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_model_that_matches_one_process_is_ok(library):
    verdict = verify(*job(library).parts())
    assert verdict.ok, str(verdict)
