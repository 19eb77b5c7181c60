import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from npuflow.processes.channel import Channel


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Channel(ours.fileno()), Channel(theirs.fileno())


def inodes(fds):
    found = [os.fstat(fd).st_ino for fd in fds]
    for fd in fds:
        os.close(fd)
    return found


def test_one_read_gets_a_short_message_with_its_descriptors(ends):
    sender, receiver = ends
    sender.send("start", [sender.fd])
    assert receiver.receive() == ["start"]
    assert inodes(receiver.take_fds(1)) == [os.fstat(sender.fd).st_ino]


@pytest.mark.parametrize("count", [1, 253, 254, 507])
def test_messages_and_descriptors_that_need_several_writes_arrive_whole(ends, count):
    sender, receiver = ends
    first, second = (os.fstat(end.fd).st_ino for end in ends)
    large = bytes(range(256)) * 8192

    def send():
        sender.send(large, [sender.fd] * count)
        sender.send("next", [receiver.fd])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(send)
        assert [receiver.wait(), receiver.wait()] == [large, "next"]
    assert inodes(receiver.take_fds(count)) == [first] * count
    assert inodes(receiver.take_fds(2)) == [second]
