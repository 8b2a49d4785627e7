"""Serves grpcio's own health service, from the files in the working directory.

`config` has the ports and the certificate. `statuses` has each service's status, and is read again
at SIGHUP.
"""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Before any thread starts, so that only the loop below takes the signal.
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

servicer = health.HealthServicer()


def read_statuses():
    for service, status in json.loads(Path("statuses").read_text()).items():
        servicer.set(service, health_pb2.HealthCheckResponse.ServingStatus.Value(status))


config = json.loads(Path("config").read_text())
server = grpc.server(ThreadPoolExecutor(max_workers=2))
health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
server.add_insecure_port(f"[::]:{config['port']}")
pair = [Path(config[file]).read_bytes() for file in ("key", "certificate")]
server.add_secure_port(f"[::]:{config['tls_port']}", grpc.ssl_server_credentials([pair]))
read_statuses()
server.start()
Path("pid").write_text(str(os.getpid()))
while True:
    signal.sigwait([signal.SIGHUP])
    read_statuses()
