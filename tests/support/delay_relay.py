"""`delay_relay.py TAP TAP SECONDS` carries frames between two new tap devices, each SECONDS late.

It stands in for netem, which not every kernel has, and runs until its stdin closes.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

# From linux/if_tun.h.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x0002, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4, TUN_F_TSO6 = 0x01, 0x02, 0x04


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR)
    request = struct.pack("16sH22x", name.encode(), IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)
    fcntl.ioctl(tap, TUNSETIFF, request)
    # With offloads a frame holds up to 64 KiB of TCP, which lets Python keep up with a gigabit.
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6)
    return tap


def relay(near, far, seconds):
    other_end = {near: far, far: near}
    in_flight = deque()
    while True:
        wait = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for source in select.select([sys.stdin, near, far], [], [], wait)[0]:
            if source is sys.stdin:
                return
            frame = os.read(source, 1 << 17)
            in_flight.append((time.monotonic() + seconds, other_end[source], frame))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, tap, frame = in_flight.popleft()
            with suppress(OSError):  # A tap that is not up yet drops the frame.
                os.write(tap, frame)


if __name__ == "__main__":
    taps = open_tap(sys.argv[1]), open_tap(sys.argv[2])
    print("ready", flush=True)
    relay(*taps, float(sys.argv[3]))
