import hashlib
import itertools
import os
import sys
import uuid

import pytest
from hypothesis import HealthCheck, settings

import vecenv
from tests.support import MARK, PORTABLE, marked_processes, wait_until
from tests.vector.rollout.quests import WAYS
from vecenv.vector.tensors import DeviceOutput

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


SHARED_PARAMETERS = "transport", "mode", "device", "way"


def pytest_addoption(parser):
    parser.addoption(
        "--everything", action="store_true", help="the long tests, and all combinations of parameters"
    )


def covered_by(item):
    """Each value of its parameters, and each pair of values that are the test's own."""
    given = getattr(getattr(item, "callspec", None), "params", {})
    # A case that is skipped covers nothing for the others.
    if not given or given.get("device") == "cuda" or item.get_closest_marker("all_combinations"):
        return {item.nodeid}
    values = [(name, repr(value)) for name, value in given.items()]
    own = [value for value in values if value[0] not in SHARED_PARAMETERS]
    return {*values, *itertools.combinations(own, 2)}


def pytest_collection_modifyitems(config, items):
    """Of a test's combinations of parameters, keep enough to cover them. Tests differ in which those are."""
    if config.getoption("--everything"):
        return
    kept = set()
    short = [item for item in items if not item.get_closest_marker("long")]
    for _, cases in itertools.groupby(short, lambda item: item.nodeid.partition("[")[0]):
        shuffled = sorted(cases, key=lambda item: hashlib.sha1(item.name.encode()).digest())
        uncovered = {item: covered_by(item) for item in shuffled}
        while any(uncovered.values()):
            best = max(uncovered, key=lambda item: len(uncovered[item]))
            kept.add(best)
            uncovered = {item: values - uncovered[best] for item, values in uncovered.items()}
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    # Beside other test processes, torch's threads mostly spin for each other.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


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


@pytest.fixture(params=WAYS)
def way(request):
    """A policy for `play`, and the arguments that go with it."""
    return WAYS[request.param]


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
