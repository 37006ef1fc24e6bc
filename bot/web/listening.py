"""Opens a listening socket, and reports a port that is taken or forbidden as unusable input."""

import socket

from workers.errors import UnusableInputError


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UnusableInputError(f"can't listen: {error.strerror}") from None
