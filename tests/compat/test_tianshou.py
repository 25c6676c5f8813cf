"""The drop-in beside Tianshou's own class, and under its collectors and its PPO."""

from tests.support import python_env, run_python, side_packages


def test_it_gives_the_originals_batches_and_its_ppo_the_same_weights_through_kills(tmp_path):
    program = """
        from tests.compat import tianshou_programs as programs
        for one in programs.same_batches, programs.ppo_through_kills, programs.asynchronous_with_a_crash_row:
            one()
            print(one.__name__)
    """
    result = run_python(program, env=python_env(side_packages("tianshou"), OMP_NUM_THREADS="1"), cwd=tmp_path)
    assert result.stdout.split()[-1] == "asynchronous_with_a_crash_row"
