"""The child process of `BattleEnv`: the rules of the battle, over lines of JSON."""

import json
import random
import sys

HEALTH = 4


class Battle:
    """One battle between two teams."""

    def __init__(self, size: int, rng: random.Random) -> None:
        self._rng = rng
        self.allies, self.enemies = [HEALTH] * size, [HEALTH] * size
        self._move()

    def _move(self) -> None:
        self.shielded = [self._rng.random() < 0.5 for _ in self.enemies]
        self.in_range = [[self._rng.random() < 0.8 for _ in self.enemies] for _ in self.allies]

    def fight(self, targets: list[int]) -> None:
        for target in targets:
            if target >= 0 and not self.shielded[target]:
                self.enemies[target] = max(0, self.enemies[target] - 1)
        for health in self.enemies:
            living = [i for i, left in enumerate(self.allies) if left]
            if health and living and self._rng.random() < 0.5:
                self.allies[self._rng.choice(living)] -= 1
        self._move()


def main() -> None:
    size, rng = int(sys.argv[1]), random.Random(int(sys.argv[2]))
    battle = Battle(size, rng)
    for line in sys.stdin:
        if (targets := json.loads(line)) is None:
            battle = Battle(size, rng)
        else:
            battle.fight(targets)
        print(json.dumps([battle.allies, battle.enemies, battle.shielded, battle.in_range]), flush=True)


if __name__ == "__main__":
    main()
