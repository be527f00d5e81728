"""Ports for servers and kernels that start a while after their port is chosen."""

import socket


def free_port(host="127.0.0.1"):
    """A closed connection lingers on it for a minute, so no test beside this one is given it."""
    with socket.create_server((host, 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()
        return address[1]
