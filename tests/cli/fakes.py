"""An AdminService that answers from lists, two items a page, and records what it is asked."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1 import admin_pb2_grpc, types_pb2


class FakeAdmin(admin_pb2_grpc.AdminServiceServicer):
    def __init__(self):
        self.address = ""
        self.token = ""
        self.status = pb.GetStatusResponse(leader="leader:7070")
        self.instances = []
        self.transfers = []
        self.states_after_drain = []
        self.requests = []
        self.run_trial = None
        """Answers a RunTrialRequest. Without it, this is a release that has no such call."""

    def GetStatus(self, request, context):
        self._receive(request, context)
        return self.status

    def ListInstances(self, request, context):
        page, token = self._page(self.instances, request, context)
        return pb.ListInstancesResponse(instances=page, next_page_token=token)

    def GetInstance(self, request, context):
        instance = self._find(self.instances, request, context)
        if self.states_after_drain:
            instance.state = self.states_after_drain.pop(0)
        return pb.GetInstanceResponse(instance=instance)

    def WatchInstances(self, request, context):
        self._receive(request, context)
        yield from (pb.WatchInstancesResponse(instance=i) for i in self.instances)
        yield pb.WatchInstancesResponse(instance=self.instances[0], removed=True)

    def DrainInstance(self, request, context):
        instance = self._move(request, context, types_pb2.INSTANCE_STATE_DRAINING)
        return pb.DrainInstanceResponse(instance=instance)

    def ResumeInstance(self, request, context):
        instance = self._move(request, context, types_pb2.INSTANCE_STATE_READY)
        return pb.ResumeInstanceResponse(instance=instance)

    def EvictInstance(self, request, context):
        instance = self._move(request, context, types_pb2.INSTANCE_STATE_EVICTED)
        return pb.EvictInstanceResponse(instance=instance)

    def SetInstanceRole(self, request, context):
        instance = self._find(self.instances, request, context)
        instance.role = request.role
        return pb.SetInstanceRoleResponse(instance=instance)

    def ListTransfers(self, request, context):
        page, token = self._page(self.transfers, request, context)
        return pb.ListTransfersResponse(transfers=page, next_page_token=token)

    def GetTransfer(self, request, context):
        return pb.GetTransferResponse(transfer=self._find(self.transfers, request, context))

    def WatchTransfers(self, request, context):
        self._receive(request, context)
        yield from (pb.WatchTransfersResponse(transfer=t) for t in self.transfers)

    def CancelTransfer(self, request, context):
        transfer = self._find(self.transfers, request, context)
        if transfer.state == types_pb2.TRANSFER_STATE_COMPLETED:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is already over")
        transfer.state = types_pb2.TRANSFER_STATE_CANCELLED
        return pb.CancelTransferResponse(transfer=transfer)

    def RunTrial(self, request, context):
        self._receive(request, context)
        if self.run_trial is None:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
        return self.run_trial(request, context)

    def UpdatePolicy(self, request, context):
        self._receive(request, context)
        return pb.UpdatePolicyResponse(policy=request.policy)

    def _receive(self, request, context):
        offered = dict(context.invocation_metadata()).get("authorization")
        if self.token and offered != f"Bearer {self.token}":
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        self.requests.append(request)

    def _page(self, items, request, context):
        self._receive(request, context)
        start = int(request.page_token or 0)
        return items[start : start + 2], str(start + 2) if start + 2 < len(items) else ""

    def _find(self, items, request, context):
        self._receive(request, context)
        for item in items:
            if item.id == request.id:
                return item
        return context.abort(grpc.StatusCode.NOT_FOUND, f"there is no {request.id}")

    def _move(self, request, context, state):
        instance = self._find(self.instances, request, context)
        instance.state = state
        return instance


@contextmanager
def serving(credentials=None):
    admin = FakeAdmin()
    server = grpc.server(ThreadPoolExecutor(2))
    admin_pb2_grpc.add_AdminServiceServicer_to_server(admin, server)
    if credentials:
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    admin.address = f"127.0.0.1:{port}"
    server.start()
    try:
        yield admin
    finally:
        server.stop(None).wait()
