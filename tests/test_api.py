"""The public API explains itself: in docstrings whose examples run, and in its types."""

import doctest
import inspect
import re
import sys
import typing

import pytest

import vecenv
import vecenv.testing
from tests.support import ROOT, run

pytest.importorskip("torch")
from vecenv.compat.gymnasium import AsyncVectorEnv

FUNCTIONS = {name: value for name in vecenv.__all__ if inspect.isfunction(value := getattr(vecenv, name))}
for pool in (vecenv.VectorEnv, vecenv.MultiAgentVectorEnv):
    for name, method in inspect.getmembers(pool, inspect.isfunction):
        if not name.startswith("_") and method.__module__.startswith("vecenv"):
            FUNCTIONS[method.__qualname__] = method
OPTIONS = vecenv.RestartPolicy, vecenv.Timeouts, vecenv.MemoryPolicy, vecenv.RayCluster, AsyncVectorEnv
EXAMPLES = {
    **FUNCTIONS,
    **{kind.__name__: kind for kind in (*OPTIONS, vecenv.VectorEnv, vecenv.MultiAgentVectorEnv)},
}


@pytest.mark.parametrize("public", [*FUNCTIONS.values(), *OPTIONS], ids=lambda public: public.__qualname__)
def test_each_argument_and_result_is_documented(public):
    text, signature = inspect.getdoc(public), inspect.signature(public)
    for name in signature.parameters.keys() - {"self"}:
        assert re.search(rf"\b{name}[:,]", text.partition("Args:")[2]), name
    assert "Returns:" in text or inspect.isclass(public) or signature.return_annotation == "None"
    assert inspect.isclass(public) or typing.get_type_hints(public)["return"] is not typing.Any
    assert "Raises:" in text or public.__name__ in ("close", "stats", "sample_actions", "pop_episodes")


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_gives_what_it_says(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(EXAMPLES[name]), {"vecenv": vecenv}, name, None, 0
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


def test_repr_names_the_env_the_device_and_the_workers(make):
    envs = make("CartPole-v1", 2, num_workers=0)
    envs.close()
    assert repr(envs) == "VectorEnv('CartPole-v1', num_envs=2, num_workers=0, device=None, closed)"


def test_a_type_checker_knows_tensors_from_arrays(tmp_path):
    pytest.importorskip("mypy")
    (script := tmp_path / "typed.py").write_text(
        "import vecenv\n"
        "reveal_type(vecenv.make('E').step([0])[1])\n"
        "reveal_type(vecenv.make('E', 2, device=None, seed=0).recv()[2])\n"
        "reveal_type(vecenv.make_multi_agent('E', device='cuda').reset().behaviors['a'].active)\n"
        "reveal_type(vecenv.make('E').stats()['recent_lengths'])\n"
    )
    types = re.findall(
        r'Revealed type is "([\w.]+)', run(sys.executable, "-m", "mypy", script, cwd=ROOT).stdout
    )
    assert [name.rpartition(".")[2] for name in types] == ["Tensor", "ndarray", "Tensor", "list"]
