"""`first_token` on the slow link, with every engine held to AVX2.

Overlap can hide a transfer only behind a prefill that takes longer. With AVX-512, one core
produces SmolLM2's KV faster than 200 Mbit/s carries it, and with AVX2 it does not.
"""

from benchmarks.first_token import SLOW, figures, measure
from benchmarks.network import in_private_network
from benchmarks.systems import AVX2
from tests.engines.models import smollm_shaped

ROUNDS = 5


def run(logs):
    return figures(in_private_network(measure, logs, smollm_shaped(), AVX2, [SLOW], ROUNDS))
