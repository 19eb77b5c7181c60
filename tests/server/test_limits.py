import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from npuflow.server.api import Api
from npuflow.server.limits import LIMITS, CardLimit

pytestmark = pytest.mark.slow

TAKE_AND_GIVE_BACK = """
import os, sys, uuid
import npuflow.server.api
from npuflow.server.limits import CardLimit

npuflow.server.api._BUSY_S *= 20  # how long the other writers keep winning depends on the machine
with npuflow.server.api.Api(os.environ) as api:
    limit = CardLimit(api, f"host-busy{sys.argv[1]}", 1, uuid.uuid4())
    print("ready", flush=True)
    input()
    for _ in range(25):
        assert limit.try_take() == "held"
        limit.give_back()
"""


def test_writes_that_collide_on_the_server_are_not_taken_for_an_outage(server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    flows = [
        subprocess.Popen([sys.executable, "-P", "-c", TAKE_AND_GIVE_BACK, n], **pipes)
        for n in "012"
    ]
    for flow in flows:
        flow.stdout.readline()
    for flow in flows:
        print(file=flow.stdin, flush=True)
    for flow in flows:
        flow.communicate(timeout=300)
    assert [flow.returncode for flow in flows] == [0, 0, 0]
    assert [server.limit(f"busy{n}")["active_slots"] for n in "012"] == [0, 0, 0]


def test_one_card_gets_its_limit_before_the_next_card_asks(server):
    """Otherwise no card has an answer until the server has served nearly all of them."""
    askers, leases, together = [], [], threading.Barrier(4, timeout=120)

    def take_and_give_back(limit):
        for step in (limit.try_take, limit.give_back):
            together.wait()
            step()
            leases.append(limit.lease)

    with Api(os.environ) as api, ThreadPoolExecutor(4) as pool:
        api.event_hooks = {"request": [lambda _: askers.append(threading.get_ident())]}
        limits = [CardLimit(api, f"host-turns{n}", 1, uuid.uuid4()) for n in range(4)]
        list(pool.map(take_and_give_back, limits))
    assert list(map(bool, leases)) == [True] * 4 + [False] * 4
    assert len(list(groupby(askers))) <= 8 < len(askers)


def test_a_limit_that_is_raised_again_or_made_active_again_is_taken_once(server):
    with Api(os.environ) as api:
        limit = CardLimit(api, "host-edited", 2, uuid.uuid4())

        def after(**edit):
            server.call("PATCH", f"{LIMITS}/{limit.name}", edit)
            return limit.keep(), server.limit("edited")["active_slots"]

        assert limit.try_take() == "held"
        assert after(active=False) == ("held", 0)
        assert after(active=True) == ("held", 1)
        assert after(limit=0) == ("closed", 1)
        assert limit.try_take() == "closed" and server.limit("edited")["active_slots"] == 0
        server.call("PATCH", f"{LIMITS}/{limit.name}", {"limit": 1})
        assert limit.try_take() == "held" and server.limit("edited")["limit"] == 2
