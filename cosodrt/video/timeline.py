"""Giving each decoded frame its number and time, and noticing the frames that never came out of the decoder."""

import heapq
from typing import NamedTuple


class FramePosition(NamedTuple):
    """Where a decoded frame lies in its video: its number from 0, and its time in seconds."""

    number: int
    time: float
    lost_before: int
    """How many frames are missing between the previous frame and this one."""


class Timeline:
    """Numbers one file's frames as they are decoded. All times are in seconds.

    An intact file can have gaps in its timestamps, and packets that hold no frame. So neither counts as a lost frame
    until the decoder or the container has reported damage.
    """

    def __init__(self, period: float, start: float | None) -> None:
        """Start a timeline. `period` is the usual time between frames, and `start` the first timestamp, if known."""
        self._period, self.start = period, start
        self._expected: list[float] = []
        self._given_up: set[float] = set()
        self._failed_without_time = 0
        self._doubtful_packets: set[int] = set()
        self._given_up_packets: set[int] = set()
        self._last_time: float | None = None
        self._rate_varies = False
        self.damaged = False
        """The reader sets this once a packet or a frame has turned out to be damaged."""
        self.may_have_gaps = False
        """The reader sets this once the demuxer may have skipped damaged packets."""
        self.count = 0
        """How many frames there have been so far, lost ones included."""

    def expect(self, time: float) -> None:
        """Note that a packet went into the decoder, for a frame to be shown at `time`."""
        heapq.heappush(self._expected, time)

    def note_failed_packet_without_time(self) -> None:
        """Note that a packet without a timestamp could not be decoded, which counts as one lost frame."""
        self._failed_without_time += 1

    def note_doubtful_packet(self, number: int) -> None:
        """Note that the decoder complained of a packet without a timestamp, which may still give a frame.

        It counts as one lost frame if the frame of a later packet comes out first, or if the file ends.
        """
        self._doubtful_packets.add(number)

    def _take_overdue_packets(self, number: int) -> int:
        """Count the doubtful packets that went in before the one with this number, and have given no frame."""
        overdue = {earlier for earlier in self._doubtful_packets if earlier < number}
        self._doubtful_packets -= {*overdue, number}
        self._given_up_packets |= overdue
        return len(overdue)

    def _take_overdue(self, time: float) -> int:
        """Count the lost frames among those that should have come before the one at `time`."""
        overdue = 0
        while self._expected and self._expected[0] <= time:
            if (expected := heapq.heappop(self._expected)) < time and self.damaged:
                self._given_up.add(expected)
                overdue += 1
        return overdue

    def locate(self, time: float | None, packet_number: int | None = None) -> FramePosition | None:
        """Return the position of the next decoded frame. `time` is its timestamp, if the file has one for it.

        `packet_number` is the number of the packet that held it, in a file without presentation timestamps.
        Damage can put frames out of order. The result is None for a frame that arrives after it was counted as lost.
        """
        if time in self._given_up or packet_number in self._given_up_packets:
            return None
        lost = self._failed_without_time + (0 if time is None else self._take_overdue(time))
        lost += 0 if packet_number is None else self._take_overdue_packets(packet_number)
        self._failed_without_time = 0
        previous = -self._period if self._last_time is None else self._last_time
        seconds = previous + (lost + 1) * self._period
        if time is not None:
            if self.start is None:
                self.start = time - seconds
            if time - self.start > max(previous, 0):
                seconds = time - self.start
            gap = round((seconds - previous) / self._period) - 1
            if self.may_have_gaps and not (self._rate_varies and lost):
                lost = max(gap, lost)
            elif gap != lost and self._last_time is not None:
                self._rate_varies = True
        self._last_time = seconds
        self.count += lost + 1
        return FramePosition(self.count - 1, seconds, lost)

    def lost_at_end(self) -> int:
        """Return how many frames are missing after the last one that was decoded."""
        return self._failed_without_time + len(self._doubtful_packets) + (len(self._expected) if self.damaged else 0)
