"""The network over which workers talk."""

import os

import psutil


def name_gloo_interface(address: str) -> None:
    """Has gloo use the interface with this node's address in Ray, unless the operator names one.

    By itself gloo takes the address of the host's name, which on Debian and Ubuntu is 127.0.1.1.
    """
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address.partition("%")[0] == address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
