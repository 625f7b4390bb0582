"""Passes TCP on to a local port, with all that clients send arriving late: delay_proxy.py LISTEN TARGET SECONDS

Answers are spliced, never copied, since the proxy shares its cores with what is being timed.
"""

import contextlib
import fcntl
import os
import queue
import socket
import sys
import threading
import time

CHUNK_BYTES = 1 << 20
CHUNKS_IN_FLIGHT_MAX = 1024


def pass_answers(server: socket.socket, client: socket.socket) -> None:
    reader, writer = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
        while count := os.splice(server.fileno(), writer, CHUNK_BYTES):
            while count:
                count -= os.splice(reader, client.fileno(), count)
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)
    os.close(reader)
    os.close(writer)


def deliver(chunks: queue.Queue[tuple[float, bytes]], server: socket.socket) -> None:
    while True:
        due, chunk = chunks.get()
        if (wait := due - time.monotonic()) > 0:
            time.sleep(wait)
        with contextlib.suppress(OSError):
            server.sendall(chunk) if chunk else server.shutdown(socket.SHUT_RDWR)
        if not chunk:
            return


def serve(client: socket.socket, target: tuple[str, int], delay: float) -> None:
    with client, socket.create_connection(target) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        chunks: queue.Queue[tuple[float, bytes]] = queue.Queue(CHUNKS_IN_FLIGHT_MAX)
        threads = [
            threading.Thread(target=pass_answers, args=(server, client)),
            threading.Thread(target=deliver, args=(chunks, server)),
        ]
        for thread in threads:
            thread.start()
        with contextlib.suppress(OSError):
            while chunk := client.recv(CHUNK_BYTES // 8):
                chunks.put((time.monotonic() + delay, chunk))
        chunks.put((0, b""))
        for thread in threads:
            thread.join()


def relay(listener: socket.socket, target: tuple[str, int], delay: float) -> None:
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0], target, delay)).start()


def main(listen: str, target: str, delay: str) -> None:
    relay(socket.create_server(("", int(listen)), backlog=1024), ("127.0.0.1", int(target)), float(delay))


if __name__ == "__main__":
    main(*sys.argv[1:])
