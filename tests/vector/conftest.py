import pytest

from vecenv.vector.tensors import DeviceOutput


@pytest.fixture(params=["cpu", "uploaded", "cuda"])
def device(request, monkeypatch):
    """The uploaded path is the one for GPUs, here with the CPU as its device."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "uploaded":
        monkeypatch.setattr("vecenv.vector.tensors.CpuOutput", DeviceOutput)
    return request.param.replace("uploaded", "cpu")
