"""Bring up the loopback interface of a new network namespace, and run a command."""

import fcntl
import os
import socket
import struct
import sys

SET_FLAGS, UP = 0x8914, 0x1
with socket.socket() as handle:
    fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sh22x", b"lo", UP))
os.environ.update(
    GLOO_SOCKET_IFNAME="lo", SPARK_LOCAL_IP="127.0.0.1", SPARK_LOCAL_HOSTNAME="localhost"
)
os.execv(sys.argv[1], sys.argv[1:])
