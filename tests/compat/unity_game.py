"""A stand-in Unity build with something to learn. Its chance comes from the seed that the trainer sends.

Picker: three agents of one group each see a lit lamp among three, and get 1 for naming it. An episode has 5 steps.
  A vector is the lamps, the parameter "level", and the player's seed.
Late: one agent, only in the player on an odd port, from its tenth step on.
"""

import os
import random
import struct
import sys

from tests.adapters.unity_stand_in import PARAMETERS, RESET, Player, main, messages_in, stat

SUM = 2


class Game(Player):
    def __init__(self, has_late_agent):
        super().__init__()
        self.has_late_agent, self.rng, self.level, self.lamps = has_late_agent, None, 0, {}

    def hear(self, command):
        self.rng = self.rng or random.Random(self.seed)
        for channel, size, body in messages_in(command.side_channel):
            if channel == PARAMETERS and body[4 : 4 + size] == b"level":
                (self.level,) = struct.unpack("<f", body[-4:])  # a constant, or a sampler's upper end
        self.t = 0 if command.command == RESET else self.t + 1
        named = [action.discrete_actions[0] for action in command.agent_actions["Picker?team=0"].value]
        self.rewards = {number: lamp == own for (number, lamp), own in zip(self.lamps.items(), named)}

    def speak(self, output):
        is_over = self.t and self.t % 5 == 0
        self.lamps = {number: self.rng.randrange(3) for number in self.rng.sample([1, 2, 3], 3)}
        for done in [True, False] if is_over else [False]:
            for number, lamp in self.lamps.items():
                agent = self.add(output, "Picker?team=0", number, 0, [3])
                agent.done, agent.group_id = done, 1
                agent.reward = self.rewards.get(number, 0) * (done or not is_over)
                lamps = [float(lamp == place) for place in range(3)]
                agent.observations.add(shape=[3], name="lamps").float_data.data.extend(lamps)
                about = agent.observations.add(shape=[2], name="about", observation_type=1)
                about.float_data.data.extend([self.level, self.seed % 1000 / 1000])
        if self.has_late_agent and self.t >= 10:
            agent = self.add(output, "Late?team=0", 9, 1, [])
            agent.reward, agent.done = 1, self.t % 4 == 0
            agent.observations.add(shape=[1]).float_data.data.append(0)
        output.rl_output.side_channel = stat("level", self.level) + stat("steps", 1, SUM)


if __name__ == "__main__":
    if "--broken" in sys.argv:
        sys.exit(3)
    port = int(sys.argv[sys.argv.index("--mlagents-port") + 1])
    with open(f"player-{port}.pid", "w") as file:
        print(os.getpid(), file=file)
    main(sys.argv[1:], Game(port % 2))
