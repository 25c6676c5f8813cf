import itertools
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


def pytest_addoption(parser):
    parser.addoption("--all-combinations", action="store_true", help="of parameters, and not just every pair")


def pairs_in(item):
    """Of its parameters' values. A test with fewer than three has only itself to cover."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    if len(given) < 3 or item.get_closest_marker("all_combinations"):
        return {item.nodeid}
    return set(itertools.combinations([(name, repr(value)) for name, value in given.items()], 2))


def pytest_collection_modifyitems(config, items):
    """Of a test's combinations of parameters, keep enough that every two values meet."""
    if config.getoption("--all-combinations"):
        return
    kept = set()
    for _, cases in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        uncovered = {item: pairs_in(item) for item in cases}
        while any(uncovered.values()):
            best = max(uncovered, key=lambda item: len(uncovered[item]))
            kept.add(best)
            uncovered = {item: pairs - uncovered[best] for item, pairs in uncovered.items()}
    items[:] = [item for item in items if item in kept]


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
