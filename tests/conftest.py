import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

import vecenv
from tests.support import MARK, PORTABLE, marked_processes, wait_until
from vecenv.vector.tensors import DeviceOutput

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def pytest_collection_modifyitems(items):
    """ZeroMQ carries the rows of every mode alike, so a test of what is in the rows need not cross the two."""

    def is_duplicate(item):
        given = getattr(getattr(item, "callspec", None), "params", {})
        crossed = given.get("transport") == "zmq" and given.get("mode", "same_step") != "same_step"
        return crossed and not PORTABLE and item.get_closest_marker("one_mode_over_zeromq")

    items[:] = [item for item in items if not is_duplicate(item)]


@pytest.fixture(autouse=True)
def nothing_left(monkeypatch):
    """Every test also promises that no process it started outlives it."""
    monkeypatch.setenv(MARK, uuid.uuid4().hex)
    yield
    try:
        wait_until(lambda: not marked_processes(), "the test's processes to end", timeout=10)
    finally:
        for process in marked_processes():
            process.kill()


@pytest.fixture(params=["zmq"] if PORTABLE else ["shared_memory", "zmq"])
def transport(request):
    return request.param


@pytest.fixture(params=["same_step", "next_step", "disabled"])
def mode(request):
    return request.param


@pytest.fixture(params=["cpu", "uploaded", "cuda"])
def device(request, monkeypatch):
    """The uploaded path is the one for GPUs, here with the CPU as its device."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == "uploaded":
        monkeypatch.setattr("vecenv.vector.tensors.CpuOutput", DeviceOutput)
    return request.param.replace("uploaded", "cpu")


def _maker(factory):
    pools = []

    def make(*args, **options):
        pools.append(factory(*args, **{"device": None, **options}))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()


@pytest.fixture
def make(nothing_left):
    """`vecenv.make`, with NumPy results unless told otherwise, closed after the test."""
    yield from _maker(vecenv.make)


@pytest.fixture
def make_multi(nothing_left):
    yield from _maker(vecenv.make_multi_agent)
