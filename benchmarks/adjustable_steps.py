"""vLLM's scheduler, with a --max-num-batched-tokens that a benchmark can change between trials.

That spares it two more engines for every value. The file that STEP_TOKENS_FILE names has the value.
"""

import os
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler


class AdjustableScheduler(Scheduler):
    def add_request(self, request):
        if not self.requests:
            tokens = int(Path(os.environ["STEP_TOKENS_FILE"]).read_text())
            self.max_num_scheduled_tokens = tokens
            # vLLM demands no more slots than a step has tokens.
            self.max_num_active_reqs = min(self.scheduler_config.max_num_seqs, tokens)
        super().add_request(request)
