"""A program that speaks the ML-Agents protocol as a Unity build would, on loopback.

At step t after a reset:
  Runner (hybrid actions, a vector and a picture, group 5): agents 10 and 11 decide at every step but 4.
    At 2, agent 10 ends and begins again. At 4 both end, 11 by interruption, and nobody decides.
  Ghost (discrete) first appears at 3, and decides at every third step.
A vector is [t, the last continuous action, the parameter "gravity", the time scale].
"""

import ctypes
import io
import struct
import sys
import time
import uuid

import grpc
from mlagents_envs.communicator_objects import unity_message_pb2, unity_to_external_pb2_grpc
from PIL import Image

PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
STATS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
RESET = 1


def messages_in(data):
    """Of side channels: each one's channel, its first number and its whole body."""
    while data:
        channel, (size,) = uuid.UUID(bytes_le=data[:16]), struct.unpack_from("<i", data, 16)
        body, data = data[20 : 20 + size], data[20 + size :]
        yield channel, struct.unpack_from("<i", body)[0], body


def stat(name, value, aggregation=0):
    body = struct.pack("<i", len(name)) + name.encode() + struct.pack("<fi", value, aggregation)
    return STATS.bytes_le + struct.pack("<i", len(body)) + body


class Player:
    def __init__(self):
        self.t, self.settings, self.announced, self.deciding, self.acted = 0, {}, set(), [], {}

    def hear(self, command):
        for channel, head, body in messages_in(command.side_channel):
            if channel == PARAMETERS:
                self.settings[body[4 : 4 + head].decode()] = struct.unpack("<f", body[-4:])[0]
            elif channel == ENGINE and head == 2:
                self.settings["time_scale"] = struct.unpack("<f", body[-4:])[0]
        self.t = 0 if command.command == RESET else self.t + 1
        self.acted = dict(zip(self.deciding, command.agent_actions["Runner?team=0"].value))

    def speak(self, output):
        self.deciding = [] if self.t == 4 else [10, 11]
        ending = {2: [10], 4: [10, 11]}.get(self.t, [])
        for number, done in [(n, True) for n in ending] + [(n, False) for n in self.deciding]:
            self.add_runner(output, number, done, fresh=not done and number in ending)
        if self.t and self.t % 3 == 0:
            ghost = self.add(output, "Ghost?team=1", 20, 0, [2])
            ghost.reward = 100
            ghost.observations.add(shape=[1]).float_data.data.append(self.t)
        output.rl_output.side_channel = stat("speed", self.t)

    def add(self, output, behavior, number, continuous, branches):
        if behavior not in self.announced:
            self.announced.add(behavior)
            spec = output.rl_initialization_output.brain_parameters.add(brain_name=behavior).action_spec
            spec.num_continuous_actions, spec.num_discrete_actions = continuous, len(branches)
            spec.discrete_branch_sizes.extend(branches)
        return output.rl_output.agentInfos[behavior].value.add(id=number)

    def add_runner(self, output, number, done, fresh):
        agent = self.add(output, "Runner?team=0", number, 1, [2, 3])
        action = None if fresh else self.acted.get(number)
        agent.done, agent.max_step_reached = done, done and number == 11
        agent.reward = 0 if action is None else self.t + action.discrete_actions[1] / 4
        agent.group_id, agent.group_reward = 5, 0.5
        agent.action_mask.extend([False, False, True, False, False])
        pushed = 0 if action is None else action.continuous_actions[0]
        vector = [self.t, pushed, self.settings.get("gravity", 0), self.settings.get("time_scale", 0)]
        agent.observations.add(shape=[4]).float_data.data.extend(vector)
        picture = io.BytesIO()
        Image.new("RGB", (2, 2), (255, 0, 0)).save(picture, "PNG")
        agent.observations.add(shape=[3, 2, 2], compression_type=1, compressed_data=picture.getvalue())


def main(arguments, player):
    lowered = [argument.lower() for argument in arguments]
    if (log := arguments[lowered.index("-logfile") + 1]) != "-":
        with open(log, "w") as file:
            file.write(" ".join(arguments))
    if "--silent" in arguments:
        time.sleep(600)
    port = arguments[arguments.index("--mlagents-port") + 1]
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", options=[("grpc.enable_http_proxy", 0)])
    stub = unity_to_external_pb2_grpc.UnityToExternalProtoStub(channel)

    def blank():
        message = unity_message_pb2.UnityMessageProto()
        message.header.status = 200
        return message

    hello = blank()
    hello.unity_output.rl_initialization_output.communication_version = "1.5.0"
    hello.unity_output.rl_initialization_output.capabilities.baseRLCapabilities = True
    player.seed = stub.Exchange(hello, wait_for_ready=True).unity_input.rl_initialization_input.seed
    reply = stub.Exchange(blank())
    while reply.header.status == 200:
        player.hear(reply.unity_input.rl_input)
        if any(action.continuous_actions[0] == -1 for action in player.acted.values()):
            ctypes.string_at(0)
        player.speak((message := blank()).unity_output)
        reply = stub.Exchange(message)


if __name__ == "__main__":
    main(sys.argv[1:], Player())
