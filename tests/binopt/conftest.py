import pytest

from mlsys_kit.hardware import cuda


@pytest.fixture(scope="session")
def nvrtc():
    if cuda.nvrtc_version() is None:
        pytest.skip("needs NVRTC")


@pytest.fixture(scope="session")
def assembler():
    if cuda.assembler_version() is None:
        pytest.skip("needs nvJitLink")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
