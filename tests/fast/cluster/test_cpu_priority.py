import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these policies")

PROGRAM = """
import os, sys, threading
from serve_app.core.cpu_priority import give_way_to_engines, stop_giving_way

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


NAMED_THREAD = """
import os, threading
from serve_app.core.cpu_priority import give_way_to_engines

(thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
with open(f"/proc/self/task/{thread.native_id}/comm", "w") as name:
    name.write("ZMQbg/IO/0")
give_way_to_engines()
print(os.sched_getscheduler(0), os.sched_getscheduler(thread.native_id))
"""


def test_zeromqs_threads_never_give_way():
    printed = subprocess.check_output([sys.executable, "-c", NAMED_THREAD], text=True, timeout=30)

    assert printed.split() == [str(os.SCHED_BATCH), str(os.SCHED_OTHER)]
