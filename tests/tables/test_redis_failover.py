"""A RedisTable on real servers: a primary with its replica, and a node of a cluster."""

import contextlib
import socket
import socketserver
import threading
import time

import numpy as np
import pytest
import redis
from processes import free_port, redis_server
from rig import close, make

import gradpipe as gp


@contextlib.contextmanager
def forwarding(target):
    """An address whose new connections go to the port ``target[0]``, as a DNS name's would."""

    def pass_on(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", target[0]), 20) as server:
                threading.Thread(target=pass_on, args=(server, self.request), daemon=True).start()
                pass_on(self.request, server)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"redis://127.0.0.1:{proxy.server_address[1]}/0"
        proxy.shutdown()


@pytest.fixture
def pair(tmp_path):
    """The clients and the ports of a primary, and of a replica that is in step with it."""
    with contextlib.ExitStack() as stack:
        clients = []
        for name in ("first", "second"):
            (tmp_path / name).mkdir()
            more = "--repl-diskless-sync-delay", "0"
            url, _ = stack.enter_context(redis_server(tmp_path / name, more=more))
            clients.append(redis.Redis.from_url(url, socket_timeout=20))
        ports = [client.connection_pool.connection_kwargs["port"] for client in clients]
        clients[1].replicaof("127.0.0.1", ports[0])
        wait_for(clients[1])
        yield clients, ports


def wait_for(replica, primary=None):
    for _ in range(400):
        state = replica.info("replication")
        offset = primary.info("replication")["master_repl_offset"] if primary else 0
        if state["master_link_status"] == "up" and state["slave_repl_offset"] >= offset:
            return
        time.sleep(0.05)
    pytest.fail("the replica did not catch up")


@pytest.mark.slow
def test_a_replica_is_promoted_between_two_batches_of_a_step(pair, monkeypatch):
    (first, second), ports = pair
    target, ids = ports[:1], np.arange(9000)
    with forwarding(target) as url:
        table = gp.RedisTable(url, "t", 1, initializer=0.0, timeout=10)
        job, send, writes = make("torch", [], {"t": table}), table.store._send_change, []

        def send_and_fail_over(*arguments):
            writes.append(send(*arguments))
            if len(writes) == 1:
                wait_for(second, first)
                second.replicaof("NO", "ONE")
                first.replicaof("127.0.0.1", ports[1])
                threading.Timer(0.5, target.__setitem__, (0, ports[1])).start()
            return writes[-1]

        monkeypatch.setattr(table.store, "_send_change", send_and_fail_over)
        job.step(t=(ids, np.ones((len(ids), 1))))
        assert len(writes) == 3 and target == ports[1:]
        close(table.lookup(ids), -np.ones((len(ids), 1)))
        assert second.hget("gradpipe:{t}:meta", "steps") == b"1"


def test_a_replica_that_stays_one_is_named(pair):
    with pytest.raises(ConnectionError, match="is a replica"):
        gp.RedisTable(f"redis://127.0.0.1:{pair[1][1]}/0", "t", 1, timeout=0.2)


def test_a_cluster_is_refused(tmp_path):
    with (
        redis_server(
            tmp_path, more=("--cluster-enabled", "yes", "--cluster-port", str(free_port()))
        ) as (url, _),
        pytest.raises(RuntimeError, match="cluster mode off"),
    ):
        gp.RedisTable(url, "t", 1)
