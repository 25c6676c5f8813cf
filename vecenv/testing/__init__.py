"""Envs that crash, hang, leak and straggle on demand: for tests, configs and fault injection."""

from vecenv.testing.battle import BattleEnv
from vecenv.testing.faulty import FaultyEnv, SimulatorEnv

__all__ = ["BattleEnv", "FaultyEnv", "SimulatorEnv"]
