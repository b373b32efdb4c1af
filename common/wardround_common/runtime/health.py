"""Flower's gRPC health endpoint, on a loopback port recorded in the service's directory."""

from pathlib import Path

from wardround_common.runtime.processes import LOOPBACK

_ADDRESS_FILE = "health-address"


def make_health_arguments(directory: Path, port: int) -> list[str]:
    """Record the address in `directory`, and return the SuperLink or SuperNode arguments."""
    address = f"{LOOPBACK}:{port}"
    (directory / _ADDRESS_FILE).write_text(address)
    return ["--health-server-address", address]


def is_healthy(directory: Path) -> bool:
    """Return whether the endpoint recorded in `directory` reports SERVING within 5 seconds."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    try:
        address = (directory / _ADDRESS_FILE).read_text()
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 5)
    except (OSError, grpc.RpcError):
        return False
    return bool(reply.status == health_pb2.HealthCheckResponse.SERVING)
