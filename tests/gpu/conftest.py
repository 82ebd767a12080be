import pytest

from tests.gpu.hardware import Hardware

KINDS = [pytest.param("simulated", marks=pytest.mark.simulated_gpu), pytest.param("cuda", marks=pytest.mark.gpu)]
only_simulated = pytest.mark.parametrize("hardware", KINDS[:1], indirect=True)
only_cuda = pytest.mark.parametrize("hardware", KINDS[1:], indirect=True)


@pytest.fixture(params=KINDS, scope="module")
def hardware(request):
    return Hardware.cuda() if request.param == "cuda" else Hardware.simulated(getattr(request.module, "SIZE", 2))
