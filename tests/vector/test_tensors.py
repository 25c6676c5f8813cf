"""Tensors on a device."""

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Echo
from tests.support import assert_same, kill, marked_processes, python_env, run_python
from vecenv.testing import BattleEnv, FaultyEnv
from vecenv.vector.tensors import StagedOutput, Staging

torch = pytest.importorskip("torch")
cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
MIXED = spaces.Dict(
    wide=spaces.Box(0, 1, (2,), np.float64), pixels=spaces.Box(0, 255, (3,), np.uint8),
    one=spaces.Box(0, 1, ()), word=spaces.Text(4),
)  # fmt: skip


@pytest.fixture(params=["cpu", "staged", cuda])
def device(request, monkeypatch):
    """The staged path is the one for GPUs, here with the CPU as its device."""
    if request.param == "staged":
        monkeypatch.setattr("vecenv.vector.tensors.CpuOutput", StagedOutput)
    return request.param.replace("staged", "cpu")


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
    assert stepped.stats()["episodes"] == sent.stats()["episodes"] and stepped.stats()["steps"] == 800


def test_crash_rows_and_partial_batches_are_tensors_too(make, device):
    envs = make(FaultyEnv, 3, device=device)
    first, _ = envs.reset(seed=0)
    kill(envs.workers[2].pid)
    envs.send(torch.ones(2, dtype=torch.int32, device=device), torch.tensor([2, 0]))
    obs, reward, _, truncated, info, ids = envs.recv()
    assert ids.tolist() == [0, 2] and info["crashed"].tolist() == truncated.tolist() == [False, True]
    assert torch.equal(info["final_obs"], torch.stack([obs[0], first[2]])) and reward.tolist() == [1.25, 0]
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
    assert step.team_reward.dtype == torch.float32 and isinstance(step.env_ids, np.ndarray)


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


def test_a_staging_buffer_is_reused_only_after_its_copy_has_ended():
    class LateCopy:
        """Like a GPU's: reads its source only when someone waits for it."""

        def __init__(self, source):
            self.source, self.result = source, None

        def synchronize(self):
            self.result = self.result or self.source.tolist()

    copies, buffers = [], []

    def allocate(size):
        buffers.append(torch.zeros(size, dtype=torch.uint8))
        return buffers[-1]

    staging = Staging(allocate, record=lambda: copies[-1])
    for value in range(6):
        staging.transfer(2, lambda host, v=value: host.fill(v), lambda host: copies.append(LateCopy(host)))
    assert len(buffers) == 2 and copies[-1].result is None
    for copy in copies:
        copy.synchronize()
    assert [copy.result for copy in copies] == [[value] * 2 for value in range(6)]


def test_a_step_takes_one_transfer(make_multi, monkeypatch):
    monkeypatch.setattr("vecenv.vector.tensors.CpuOutput", StagedOutput)
    envs = make_multi(BattleEnv, 2, device="cpu", env_kwargs={"episode_limit": 1})
    envs.reset()
    actions, uploads, upload = envs.sample_actions(), [], StagedOutput._upload
    monkeypatch.setattr(
        StagedOutput, "_upload", lambda self, host: uploads.append(host) or upload(self, host)
    )
    assert envs.step(actions).final is not None and len(uploads) == 1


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
