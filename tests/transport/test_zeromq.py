"""Nobody else gets in through the pool's TCP port."""

import os
import pickle
import socket

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from tests.support import marked_processes, wait_until, zeros
from vecenv.testing import FaultyEnv
from vecenv.transport.messages import Pong
from vecenv.transport.zeromq import ZmqChannel, ZmqConnection, ZmqPoller


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def envs(make, tmp_path):
    envs = make(FaultyEnv, 2, transport="zmq", log_dir=tmp_path, env_kwargs={"episode_length": 10**9})
    envs.reset()
    return envs


def steps_soundly(envs):
    obs, reward, *_ = envs.step(zeros(2))
    assert (obs[:, 1] == reward).all()
    assert not envs.events
    return True


@pytest.mark.parametrize("keys", ["none", "own client key", "wrong server key"])
def test_a_peer_without_the_runs_keys_is_turned_away(envs, tmp_path, keys):
    # It even uses a name that the pool is waiting to hear from.
    link = envs._pool._launcher.poller.connections[b"worker-0"]
    address = link.address
    envs._pool._launcher.poller.connections[b"expected"] = link
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger, stranger.routing_id = 0, b"expected"
        if keys != "none":
            stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            stranger.curve_serverkey = (
                address.server_key if keys == "own client key" else zmq.curve_keypair()[0]
            )
        with stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            stranger.connect(address.endpoint)
            stranger.send(pickle.dumps(Trap(str(tmp_path / "sprung"))))
            wait_until(lambda: steps_soundly(envs) and monitor.poll(0))
            assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
            stranger.disable_monitor()
    assert steps_soundly(envs)
    assert not (tmp_path / "sprung").exists()


def test_garbage_on_the_port_leaves_the_run_undisturbed(envs):
    endpoint = envs._pool._launcher.poller.address(b"").endpoint
    host, port = endpoint.removeprefix("tcp://").split(":")
    assert host == "127.0.0.1"
    for garbage in (
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        b"\xff" * 100_000,
        b"\x01\x00" + pickle.dumps(1),
        bytes(range(256)),
    ):
        with socket.create_connection((host, int(port))) as stranger:
            stranger.send(garbage)
            assert steps_soundly(envs)
    assert steps_soundly(envs)


def test_keys_are_new_for_each_run_and_in_no_command_line_or_log(envs, make, tmp_path):
    ours, theirs = (
        pool._pool._launcher.poller.address(b"") for pool in (envs, make(FaultyEnv, transport="zmq"))
    )
    assert ours.secret_key != theirs.secret_key
    assert ours.server_key != theirs.server_key
    envs.call("arm", "segfault")
    envs.step(zeros(2))
    shown = [repr(ours), repr(envs.events), *(path.read_text("latin-1") for path in tmp_path.rglob("*.*"))]
    shown += [str((process.cmdline(), process.environ())) for process in marked_processes()]
    assert not any(key.decode() in text for text in shown for key in (ours.secret_key, ours.server_key))


def test_shared_memory_opens_no_tcp_port(make, transport):
    make(FaultyEnv, transport=transport).reset()
    sockets = [
        found
        for process in (psutil.Process(), *marked_processes())
        for found in process.net_connections("tcp")
    ]
    assert [found.laddr.ip for found in sockets if found.status == "LISTEN"] == ["127.0.0.1"] * (
        transport == "zmq"
    )


@pytest.mark.timeout(30)
def test_a_send_after_the_peer_has_hung_up_returns():
    poller = ZmqPoller("127.0.0.1")
    connection = ZmqConnection(poller, b"node", None)
    channel = ZmqChannel(connection.address, monitored=True)
    channel.send(Pong())
    wait_until(lambda: poller.serve(poller.wait(0.01)) or poller.inbox)
    poller.close()
    assert channel.hangups.poll(20_000)
    wait_until(lambda: channel.send(Pong()) or not channel.sock.poll(0, zmq.POLLOUT))
    channel.send(Pong())
    channel.close()
