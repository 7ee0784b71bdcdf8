"""The default transport: each layer's bytes follow its frame on the KV connection.

The source's end of it is in `worker/source.py`.
"""

import functools

from kvrelay_connector.transport.base import Transport
from kvrelay_connector.transport.conversation import Conversation


class TcpTransport(Transport):
    def move(self, conversation: Conversation) -> None:
        fetch, connection = conversation.fetch, conversation.connection
        fill = functools.partial(connection.receive_into, on_progress=fetch.note_progress)
        conversation.ask(one_sided=False)
        while not conversation.all_ready:
            layer = conversation.layers[conversation.await_layer()]
            self._memory.write(layer, fill, fetch.check)
            conversation.layer_arrived()
