import socket
from contextlib import suppress

import msgspec

from reknit.agent import protocol
from reknit.agent.transport.join import JoinRequest, JoinResponse
from reknit.agent.transport.node_ranks import NodeRankGrant, NodeRankRefusal, NodeRankRequest
from reknit.cluster.kvstore import KVRequest
from reknit.net.channel import Channel, WireError

from support.fuzzing import damaged, example, fuzz

KEY = bytes(32)
KINDS = [
    (kind, msgspec.inspect.type_info(kind))
    for kind in (
        protocol.RemoteCommand,
        protocol.RemoteEvent,
        JoinRequest | NodeRankRequest,
        JoinResponse,
        NodeRankGrant | NodeRankRefusal,
        KVRequest,
        dict[str, bytes],
    )
]


def framed(*bodies):
    sender = Channel(None, KEY, KEY)
    return b"".join(part for body in bodies for part in sender.frame(body))


def received(data, receive):
    """Return all that arrives before the first `WireError`. The end of the connection is one too."""
    ours, theirs = socket.socketpair()
    with ours, theirs, suppress(WireError):
        theirs.sendall(data)
        theirs.shutdown(socket.SHUT_WR)
        channel, found = Channel(ours, KEY, KEY), []
        while True:
            found.append(receive(channel))
    return found


def test_damaged_frames_never_deliver_what_was_not_sent():
    def check(random):
        bodies = [random.randbytes(random.randrange(40)) for _ in range(3)]
        data = damaged(sound := framed(*bodies), random, random.randint(0, 2))
        found = received(data, lambda channel: bytes(channel.receive(1000)))
        assert found == bodies[: len(found)]
        assert (found == bodies) == data.startswith(sound)

    fuzz(check, 500)


def test_any_authentic_bytes_give_a_message_or_a_wire_error():
    def check(random):
        kind, info = random.choice(KINDS)
        body = damaged(msgspec.msgpack.encode(example(info, random)), random, random.randint(0, 2))
        for message in received(framed(body), lambda channel: channel.recv_message(kind)):
            again = framed(msgspec.msgpack.encode(message))
            assert received(again, lambda channel: channel.recv_message(kind)), "It cannot be passed on."

    fuzz(check, 1000)
