"""Rollouts of leaves with no fixed shape."""

import pytest

from tests.vector.rollout.quests import Riddle, answer


@pytest.mark.parametrize("where", ["trainer", "workers"])
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
@pytest.mark.all_combinations
def test_a_rollout_of_text_equals_a_step_loop(make, transport, mode, where):
    envs, twin = (
        make(Riddle, 3, num_workers=2, seed=0, transport=transport, autoreset_mode=mode) for _ in range(2)
    )
    envs.reset()
    obs, _ = twin.reset()
    for _ in range(2):
        batch = envs.rollout(answer, 7, where=where)
        for step in range(7):
            assert batch.obs["text"][step] == list(obs["text"])
            assert batch.obs["turn"][step].tolist() == obs["turn"].tolist()
            assert batch.actions[step] == answer(obs)
            before = obs["text"]
            obs, reward, *_, info = twin.step(answer(obs))
            finals = info.get("final_obs", [None] * 3)
            after = [final["text"] if final else text for final, text in zip(finals, obs["text"])]
            assert batch.next_obs["text"][step] == (after if batch.valid[step].all() else list(before))
            assert batch.reward[step].tolist() == reward.tolist()
        assert batch.last_obs["text"] == obs["text"]


@pytest.mark.parametrize("where", ["trainer", "workers"])
def test_with_several_agents_each_slot_has_its_own(make_multi, where):
    def policy(step):
        texts = step.behaviors["agent"].obs["text"]
        return {"agent": [[f"{len(text)}!" for text in row] for row in texts]}

    envs, twin = (make_multi(Riddle, 2, seed=0) for _ in range(2))
    envs.reset()
    step = twin.reset()
    batch = envs.rollout(policy, 5, where=where)
    for index in range(5):
        assert batch.seen.behaviors["agent"].obs["text"][index] == list(
            map(list, step.behaviors["agent"].obs["text"])
        )
        assert batch.actions["agent"][index] == policy(step)["agent"]
        step = twin.step(policy(step))
        result = (step.final or step).behaviors["agent"]
        assert batch.result.behaviors["agent"].obs["text"][index] == list(map(list, result.obs["text"]))
