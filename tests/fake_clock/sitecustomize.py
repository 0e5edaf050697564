"""Gives a scan and its workers a clock that no real work moves. Python loads this from PYTHONPATH.

Time passes when the scanned project calls `time.sleep`, which then returns at once. It also passes, a second at each
look, for as long as the process lives whose id stands in the file `stuck`.
"""

import math
import sys
import threading
import time
from pathlib import Path

import psutil

from gradaudit.common import clock

TICK = 1e-5  # for each look at the clock, so that nothing takes no time at all
PROJECT = Path.cwd()
real_sleep = time.sleep


class FakeClock:
    seconds, alarm_at, ring = 0.0, math.inf, None

    def now(self):
        self.seconds += TICK
        stuck = PROJECT / "stuck"
        if stuck.exists() and (pid := stuck.read_text()) and psutil.pid_exists(int(pid)):
            self.seconds += 1
        return self.seconds

    def set_alarm(self, seconds, ring):
        self.alarm_at, self.ring = self.seconds + seconds, ring

    def cancel_alarm(self):
        self.alarm_at = math.inf

    def sleep(self, seconds):
        caller = Path(sys._getframe(1).f_code.co_filename).resolve()
        ours = caller.is_relative_to(PROJECT) and not caller.is_relative_to(sys.prefix)
        if not ours or threading.current_thread() is not threading.main_thread():
            return real_sleep(seconds)
        end = self.seconds + seconds
        while self.alarm_at <= end:
            self.seconds = max(self.seconds, self.alarm_at)
            self.alarm_at = self.seconds + 0.05
            self.ring()
        self.seconds = end


fake = FakeClock()
clock.now, clock.set_alarm, clock.cancel_alarm, time.sleep = fake.now, fake.set_alarm, fake.cancel_alarm, fake.sleep
