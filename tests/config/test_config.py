"""Configs, as people save and mistype them."""

import pytest

import vecenv
from tests.support import ROOT
from vecenv.config import load_config
from vecenv.sizes import parse_size

CLEAN = """# Café
env: CartPole-v1
num_envs: 10
env_kwargs:
  max_episode_steps: 1000
env_vars:
  LEVEL: "1.10"
timeouts:
  step: 0.5
  start: null
memory:
  total_limit: 2GB
restart:
  fatal: [KeyError, "json:JSONDecodeError"]
"""


def load(tmp_path, content, name="config.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        *(
            CLEAN.encode(name)
            for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\t \r"),
        CLEAN.encode("utf-32-be"),
        "---\nformat: 1\n" + CLEAN.replace("1000", "1e3").replace(": 10\n", ": 010\n").replace("0.5", "5e-1"),
        CLEAN.replace('"1.10"', "1.10").replace("null", "None"),
    ],
)
def test_files_as_people_save_them_give_the_same_result(tmp_path, content):
    assert repr(load(tmp_path, content, "my config.yml")) == repr(load(tmp_path, CLEAN))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=ascii)
def test_a_block_scalar_is_never_rewritten(tmp_path, line_end):
    rows = ["#S  ", "# G\t", "   ", "\u00a0\u00a0#", "door:\u00a0open"]
    lines = ["env: A", "env_kwargs:", "  maze: |", *(f"    {row}" for row in rows), ""]
    assert load(tmp_path, line_end.join(lines)).arguments["env_kwargs"] == {"maze": "\n".join(rows) + "\n"}


def test_a_config_makes_its_pool_and_arguments_override_it(tmp_path):
    config = load(tmp_path, CLEAN.replace("2GB", "2 gb"))
    assert config.arguments["timeouts"] == vecenv.Timeouts(step=0.5, start=None)
    assert parse_size(config.arguments["memory"].total_limit) == 2 * 10**9
    with vecenv.make_from_config(tmp_path / "config.yaml", num_envs=2, device=None) as envs:
        assert envs.get_attr("_max_episode_steps") == (1000, 1000)


def test_the_options_for_restarts(tmp_path):
    text = """
    env: CartPole-v1
    restart: {keep_attrs: [level], keep_state: true, spares: 2}
    timeouts: {dead_simulator: none}
    memory: {per_env: 2 GiB}
    """
    arguments = load(tmp_path, text).arguments
    assert arguments["restart"] == vecenv.RestartPolicy(keep_attrs="level", keep_state=True, spares=2)
    assert arguments["timeouts"].dead_simulator is None
    assert arguments["memory"].per_env == "2 GiB"


BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{b}: &{b} [{f'*{a}, ' * 9}]\n" for a, b in zip("abcdefgh", "bcdefghi")
)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("env: A\nnum_env: 2", "unknown key 'num_env'.*nearest valid key is 'num_envs'"),
        ("env: A\nmemory: {soft_limt: 1GB}", "memory: unknown key 'soft_limt'.*'soft_limit'"),
        ("env: A\nseed: 1\nseed: 2", "line 3: the key 'seed' is repeated from line 2"),
        ("env: A\nnum_envs: 1e12", "num_envs: .*65536"),
        ("env: A\nnum_envs: yes", "num_envs: .*not true or false"),
        ("env: A\nnum_workers: lots", "num_workers"),
        ("env: A\nmemory: {soft_limit: plenty}", "soft_limit: 'plenty' is not a size"),
        ("env: A\nautoreset_mode: never", "same_step"),
        ("env: A\nmax_agents: 2", "multi_agent: true"),
        ("env: A\nrestart: {fatal: [Nonsense]}", "'Nonsense'"),
        ("env: A\nfactory: json:loads", "either"),
        ("factory: nowhere:make", "No module named 'nowhere'"),
        ("env: !!python/object/apply:os.getpid []", "line 1: could not determine a constructor"),
        ("env: A\nenv_kwargs:\n\tx: 1", "line 3.*tabs"),
        ("env:\u00a0A\nnum_envs: 2", "line 2.*no-break spaces"),
        ("env: A\nenv_kwargs:\n\u00a0\u00a0x: 1", "line 3.*invisible spaces"),
        ("env: A\nenv_kwargs:\n  x:\n    y:\u00a01", "line 4.*invisible spaces"),
        ("env: \u201cA\u201d", "typographic"),
        ("env: Café".encode("cp1252"), "UTF-8"),
        ("format: 2\nenv: A", "format"),
        ("", "key: value"),
        (bytes(range(256)), "not YAML"),
        ("env: " + "[" * 100_000, "20 levels"),
        ("env: &a [*a]", "20 levels"),
        (BOMB, "100000 values"),
        ("#" * 2_000_000, "1 MiB"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_mistake_is_named(tmp_path, content, words):
    with pytest.raises(ValueError, match=f"config.yaml: .*{words}"):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        ("classic_control", "numpy"),
        ("atari", "ale_py"),
        ("mujoco", "mujoco"),
        ("pettingzoo", "mpe2"),
        ("smac", "numpy"),
        ("ram_stress", "numpy"),
    ],
)
def test_the_shipped_configs_run(name, needs):
    pytest.importorskip(needs)
    with vecenv.make_from_config(ROOT / "configs" / f"{name}.yaml", num_envs=2, device=None) as envs:
        envs.reset()
        envs.step(envs.sample_actions())
        assert envs.stats()["steps"] == 2


def test_the_unity_config_makes_a_player():
    config = load_config(ROOT / "configs/unity.yaml")
    assert config.multi_agent
    assert config.arguments["env"] == vecenv.unity_player("builds/3DBall.x86_64")
