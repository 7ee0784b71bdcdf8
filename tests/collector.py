"""An OTLP receiver over gRPC that keeps the spans it is sent."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span


@dataclass
class Received:
    instance: str
    span: Span


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, port=0):
        self._received = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self.url = f"http://127.0.0.1:{port}"
        self._server.start()

    def Export(self, request, context):
        for batch in request.resource_spans:
            resource = {a.key: a.value.string_value for a in batch.resource.attributes}
            instance = resource.get("service.instance.id", "")
            self._received += [
                Received(instance, s) for scope in batch.scope_spans for s in scope.spans
            ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, trace_id):
        return [received for received in self._received if received.span.trace_id.hex() == trace_id]

    def close(self):
        self._server.stop(None)


if __name__ == "__main__":
    with closing(Collector(sys.argv[1])):
        signal.pause()
