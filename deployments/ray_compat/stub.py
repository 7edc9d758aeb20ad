"""What the raylet runs in place of a Python process. It has the fork server run the script, and lasts as long as that.

`python stub.py SCRIPT ARGUMENTS` imports next to nothing, unless no fork server answers and it runs the script itself.
"""

import marshal
import os
import socket
import sys

SOCKET_VARIABLE = "DEGAS_FORKS"


def main() -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(os.environ[SOCKET_VARIABLE]) == 0:
            socket.send_fds(connection, [b"."], [0, 1, 2])
            connection.sendall(marshal.dumps((sys.argv[1:], dict(os.environ))))
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)
            return
    from deployments.ray_compat import forks, patches

    patches.apply()
    forks.run(sys.argv[1:])


if __name__ == "__main__":
    main()
