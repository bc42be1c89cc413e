import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these policies")

PROGRAM = """
import os, sys, threading
from serve_app.cluster.precedence import give_way_to_engines, stop_giving_way

os.sched_setscheduler(0, int(sys.argv[1]), os.sched_param(0))
(thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
for change in (give_way_to_engines, stop_giving_way):
    change()
    print(os.sched_getscheduler(0), os.sched_getscheduler(thread.native_id))
"""


def policies_after_each_change(first):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, str(first)], text=True)
    return [set(map(int, line.split())) for line in output.splitlines()]


def test_every_thread_gives_way_until_an_engine_is_to_start():
    assert policies_after_each_change(os.SCHED_OTHER) == [{os.SCHED_BATCH}, {os.SCHED_OTHER}]


def test_a_policy_that_the_operator_chose_stays():
    assert policies_after_each_change(os.SCHED_IDLE) == [{os.SCHED_IDLE}, {os.SCHED_IDLE}]


CHANNEL = """
import os, psutil
from serve_app.cluster.channel import Inlet
from serve_app.cluster.precedence import give_way_to_engines

def zeromq_threads():
    ids = [thread.id for thread in psutil.Process().threads()]
    return [id for id in ids if psutil.Process(id).name().startswith("ZMQbg/")]

give_way_to_engines()
inlet = Inlet("gateway", "127.0.0.1")
print(os.sched_getscheduler(0))
while len(zeromq_threads()) < 2:  # each names itself
    os.sched_yield()
give_way_to_engines()
print(*{os.sched_getscheduler(id) for id in zeromq_threads()})
"""


def test_zeromqs_threads_never_give_way():
    printed = subprocess.check_output([sys.executable, "-c", CHANNEL], text=True, timeout=30)

    assert printed.splitlines() == [str(os.SCHED_BATCH), str(os.SCHED_OTHER)]
