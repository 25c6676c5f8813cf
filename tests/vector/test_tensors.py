"""Tensors on a device."""

import gc
import threading
import types

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Echo, Scripted
from tests.support import assert_same, kill, linux_only, marked_processes, python_env, run_python
from vecenv.testing import BattleEnv, FaultyEnv
from vecenv.vector.links import CudaLink
from vecenv.vector.tensors import DeviceOutput

torch = pytest.importorskip("torch")
MIXED = spaces.Dict(
    wide=spaces.Box(0, 1, (2,), np.float64), pixels=spaces.Box(0, 255, (3,), np.uint8),
    one=spaces.Box(0, 1, ()), word=spaces.Text(4),
)  # fmt: skip


def test_tensors_hold_what_numpy_results_do(make, device):
    tensors, arrays = (make(lambda: Echo(MIXED), 3, num_workers=2, device=d, seed=0) for d in (device, None))
    assert tensors.reset()[0]["word"] == arrays.reset()[0]["word"]
    results = [
        (tensors.step(tensors.sample_actions()), arrays.step(arrays.sample_actions())) for _ in range(30)
    ]
    for (obs, *outcome, info), (want, *wanted, want_info) in results:
        assert [x.dtype for x in (obs["wide"], obs["pixels"], *outcome, info["crashed"])] == [
            torch.float32, torch.uint8, torch.float32, torch.bool, torch.bool, torch.bool,
        ]  # fmt: skip
        assert {x.device.type for x in (obs["one"], *outcome, info["crashed"], info["final_obs"]["one"])} == {
            device
        }
        for ours, theirs in zip(
            [obs["wide"], obs["pixels"], *outcome], [want["wide"], want["pixels"], *wanted]
        ):
            np.testing.assert_allclose(ours.cpu().numpy(), theirs, rtol=1e-6)
        for env, final in enumerate(want_info.get("final_obs", [None] * 3)):
            final = final or {key: value[env] for key, value in want.items()}
            assert info["final_obs"]["word"][env] == final["word"]
            assert info["final_obs"]["pixels"][env].tolist() == final["pixels"].tolist()
        assert_same(info.get("luck"), want_info.get("luck"))
    assert any("final_info" in ours[4] for ours, _ in results)


def test_the_usual_step_equals_send_and_recv(make):
    stepped, sent = (make(Echo, 4, num_workers=2, device="cpu", seed=0) for _ in range(2))
    stepped.reset()
    sent.reset()
    for step in range(200):
        if step == 100:
            for envs in (stepped, sent):
                kill(envs.workers[0].pid)
        sent.send([0] * 4)
        assert_same(stepped.step([0] * 4), sent.recv()[:5])
    assert stepped.stats()["episodes"] == sent.stats()["episodes"]
    assert stepped.stats()["steps"] == 800


def test_crash_rows_and_partial_batches_are_tensors_too(make, device):
    envs = make(FaultyEnv, 3, device=device)
    first, _ = envs.reset(seed=0)
    kill(envs.workers[2].pid)
    envs.send(torch.ones(2, dtype=torch.int32, device=device), torch.tensor([2, 0]))
    obs, reward, _, truncated, info, ids = envs.recv()
    assert ids.tolist() == [0, 2]
    assert info["crashed"].tolist() == truncated.tolist() == [False, True]
    assert torch.equal(info["final_obs"], torch.stack([obs[0], first[2]]))
    assert reward.tolist() == [1.25, 0]
    assert envs.reset(options={"reset_mask": torch.tensor([True, False, False], device=device)})[0][0, 3] == 2


def test_multi_agent_steps_are_tensors(make_multi, device):
    envs = make_multi(BattleEnv, 2, device=device, seed=0)
    step = envs.reset()
    while step.final is None:
        step = envs.step(envs.sample_actions())
    fields = [
        *vars(step.final.behaviors["agent"]).values(),
        step.state,
        step.team_reward,
        step.first,
        step.crashed,
    ]
    assert {field.device.type for field in fields if field is not None} == {device}
    assert step.team_reward.dtype == torch.float32
    assert isinstance(step.env_ids, np.ndarray)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, "float16", np.float64])
def test_obs_dtype_applies_to_floating_leaves(make, device, dtype):
    envs = make(lambda: Echo(MIXED), 2, num_workers=0, device=device, obs_dtype=dtype)
    envs.reset(seed=0)
    obs, reward, _, _, info = envs.step([0, 0])
    wanted = {"float16": torch.float16, np.float64: torch.float64}.get(dtype, dtype)
    assert obs["wide"].dtype == info["final_obs"]["one"].dtype == wanted
    assert (obs["pixels"].dtype, reward.dtype) == (torch.uint8, torch.float32)


def test_actions_may_have_grad_be_bfloat16_or_be_a_list_of_tensors(make, device):
    envs = make(lambda: Echo(action_space=spaces.Box(0, 1, (2,))), 2, device=device)
    envs.reset()
    given = torch.full((2, 2), 0.5, requires_grad=True, device=device)
    for actions in (given * 1, given.bfloat16(), list(given), given.T):
        envs.step(actions)
        assert_same(envs.get_attr("action")[1], np.full(2, 0.5, np.float32))


def test_changing_one_result_in_place_leaves_the_others_fit_for_autograd(make, device):
    envs = make("CartPole-v1", 2, device=device, num_workers=0)
    envs.reset()
    obs, reward, *_ = envs.step([0, 0])
    weights = torch.ones(4, requires_grad=True, device=device)
    loss = (obs * weights).sum()
    reward += 1
    loss.backward()
    assert torch.equal(weights.grad, obs.sum(0))


class PretendCuda:
    """What `CudaLink` uses of torch. As on a GPU, a copy reads its source only when someone waits for it."""

    def __init__(self, refusal):
        self.refusal, self.cuda = refusal, self
        self.registered, self.staged, self.sent, self.queued, self.threads = {}, 0, 0, [], set()

    def set_device(self, device):
        pass

    def cudart(self):
        return self

    def current_stream(self, device):
        return self

    def cudaHostRegister(self, address, size, flags):
        self.threads.add(threading.get_ident())
        if not self.refusal:
            self.registered[address] = size
        return self.refusal

    def cudaHostUnregister(self, address):
        return self.registered.pop(address) * 0

    def synchronize(self):
        while self.queued:
            target, source = self.queued.pop()
            target.numpy()[...] = source

    def from_numpy(self, array):
        def to(device, non_blocking):
            self.sent += array.nbytes
            self.queued.append((torch.from_numpy(np.zeros_like(array)), array))
            return self.queued[-1][0]

        def pin_memory():
            self.staged += array.nbytes
            return self.from_numpy(array.copy())

        return types.SimpleNamespace(to=to, pin_memory=pin_memory)


@linux_only
@pytest.mark.parametrize("refusal", [0, 1], ids=["pinned", "refused"])
def test_the_way_to_a_gpu(make, monkeypatch, refusal):
    link, gpu = CudaLink(torch.device("cpu")), PretendCuda(refusal)
    link._torch = gpu
    monkeypatch.setattr("vecenv.vector.tensors.CpuOutput", DeviceOutput)
    monkeypatch.setattr("vecenv.vector.tensors.link_to", lambda device: link)
    settings = [{"padding": 5000, "episode_length": length} for length in (5, 99, 99, 99)]
    envs = make(FaultyEnv, env_kwargs=settings, device="cpu")
    size = envs.reset(seed=0)[0].numpy().nbytes
    assert len(gpu.registered) == 1 - refusal
    assert threading.get_ident() not in gpu.threads
    results = []
    for step in range(1, 11):
        gpu.sent = gpu.staged = 0
        results.append(envs.step([0] * 4))
        assert not gpu.queued
        assert gpu.staged == refusal * size
        assert 0 < gpu.sent - size - (size // 4) * (step % 5 == 0) < 100
    assert [obs[:2, 1].tolist() for obs, *_ in results] == [[step % 5, step] for step in range(1, 11)]
    assert results[4][4]["final_obs"][:, 1].tolist() == [5] * 4
    envs.close()
    assert not gpu.registered


@linux_only
@pytest.mark.parametrize("refusal", [0, 1], ids=["released", "refused"])
def test_buffers_stay_mapped_for_as_long_as_cuda_knows_them(monkeypatch, refusal):
    link = CudaLink(torch.device("cpu"))
    link._torch = gpu = PretendCuda(0)
    gpu.cudaHostUnregister = lambda address: refusal
    monkeypatch.setattr("vecenv.vector.tensors.CpuOutput", DeviceOutput)
    monkeypatch.setattr("vecenv.vector.tensors.link_to", lambda device: link)
    with vecenv.make(FaultyEnv, 2) as envs:
        envs.reset()
    del envs
    gc.collect()
    (address,) = gpu.registered
    maps = psutil.Process().memory_maps(grouped=False)
    starts = [int(part.addr.split("-")[0], 16) for part in maps if "vecenv-buffers" in part.path]
    assert (address in starts) == bool(refusal)


def test_an_env_may_return_tensors(make, device):
    def factory():
        import torch

        def tensor(value):  # like one on a GPU, NumPy cannot read it as it is
            return torch.tensor(value, device=device, requires_grad=True)

        env = Scripted(spaces.Box(0, 9, (2,)))
        over = torch.tensor(True, device=device)
        env.result = {"obs": tensor([1.0, 2.0]), "reward": tensor(3.0), "over": over, "cut": ~over}
        return env

    envs = make(factory)
    envs.reset()
    _, reward, terminated, truncated, info = envs.step([0])
    assert (reward[0], terminated[0], truncated[0]) == (3, True, False)
    assert info["final_obs"][0].tolist() == [1, 2]
    assert not getattr(info["final_obs"][0], "is_cuda", False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_fast_steps_are_not_overwritten_while_the_gpu_is_busy(make):
    envs = make(FaultyEnv, 4, env_kwargs={"padding": 100_000, "episode_length": 999}, device="cuda")
    envs.reset(seed=0)
    torch.cuda._sleep(2_000_000_000)
    kept = [envs.step(np.zeros(4, int))[0] for _ in range(20)]
    for steps, obs in enumerate(kept, 1):
        assert (obs[:, 4:] == obs[:, :1] + steps).all()


def test_another_device_gets_its_tensors(make):
    envs = make("CartPole-v1", 2, device="meta")
    envs.reset()
    assert {x.device.type for x in envs.step([0, 1])[:4]} == {"meta"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_pools_device_decides_whatever_torchs_default(make, make_multi, device, dtype):
    with torch.device("meta"):  # as `set_default_device` does, but for this block
        envs = make(Echo, 2, device=device, obs_dtype=dtype, num_workers=0, seed=0)
        envs.reset()
        steps = [envs.step(envs.sample_actions()) for _ in range(10)]
        batch = envs.rollout(lambda obs: vecenv.PolicyOutput([0] * len(obs), ones=[1] * len(obs)), 10)
        battles = make_multi(BattleEnv, 2, device=device, obs_dtype=dtype)
        battles.reset()
        battle = battles.rollout(lambda step: {"agent": [[1] * 3] * len(step.env_ids)}, 2)
    tensors = [*steps[-1][:4], steps[-1][4]["final_obs"], batch.next_obs, batch.extras["ones"]]
    tensors += [battle.valid, battle.seen.state, battles.sample_actions()["agent"]]
    assert {tensor.device.type for tensor in tensors} == {device}


@pytest.mark.parametrize("device", ["cuda:99", "abacus"])
def test_a_missing_device_is_refused_before_anything_starts(device):
    with pytest.raises(ValueError, match=f"{device}.*torch {torch.__version__[:3]}.*device='cpu'"):
        vecenv.make(FaultyEnv, device=device)
    assert not marked_processes()


def test_a_torch_that_cannot_take_numpys_arrays_is_refused(tmp_path):
    (tmp_path / "torch.py").write_text(
        "__version__ = '2.1.0'\ndef from_numpy(array):\n    raise RuntimeError('Numpy is not available')"
    )
    result = run_python("import vecenv; vecenv.make('CartPole-v1')", env=python_env(tmp_path), code=1)
    assert f"torch 2.1.0 cannot exchange arrays with NumPy {np.__version__}" in result.stderr


def test_an_env_may_use_torch_after_the_trainer_has(make):
    torch.ones(300, 300) @ torch.ones(300, 300)

    def factory():
        import torch

        env = FaultyEnv()
        env.facts = (torch.ones(300, 300) @ torch.ones(300, 300))[0, 0].item(), torch.get_num_threads()
        return env

    assert make(factory).get_attr("facts") == ((300, 1),)


def test_torchrl_gets_the_pools_device_whatever_torchs_default(make, make_multi):
    pytest.importorskip("torchrl")
    from vecenv.compat.torchrl import PoolEnv

    with torch.device("meta"):
        for pool in (make("Pendulum-v1", 2, device="cpu"), make_multi(BattleEnv, 2, device="cpu")):
            env = PoolEnv(pool)
            step = env.rand_step(env.reset())
            assert {tensor.device.type for tensor in step.values(True, True)} == {"cpu"}
