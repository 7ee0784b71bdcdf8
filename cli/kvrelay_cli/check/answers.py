"""What an engine predicts after a prompt, and how far apart two such answers are."""

from dataclasses import dataclass
from statistics import fmean
from typing import Self

import msgspec

TOP_TOKENS = 20
"""The most that vLLM allows by default."""

Prediction = dict[str, float]
"""The log-probabilities of the likeliest tokens at one position."""


class _Logprobs(msgspec.Struct):
    top_logprobs: list[Prediction]


class _Choice(msgspec.Struct):
    prompt_token_ids: list[int]
    token_ids: list[int]
    logprobs: _Logprobs


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


def request_json(prompt: str | list[int], output_tokens: int, **fields: object) -> bytes:
    """A greedy completion that `Answer.parse` can read."""
    return msgspec.json.encode(
        {
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": TOP_TOKENS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            **fields,
        }
    )


@dataclass(frozen=True, slots=True)
class Answer:
    """A completion's prompt and output as token ids, with the engine's predictions."""

    prompt: list[int]
    tokens: list[int]
    predictions: list[Prediction]
    """One for each of `tokens`."""

    @classmethod
    def parse(cls, answer_json: bytes) -> Self:
        """Raises ValueError unless it is a completion with log-probabilities."""
        (choice,) = msgspec.json.decode(answer_json, type=_Completion).choices
        predictions = choice.logprobs.top_logprobs
        if not (len(predictions) == len(choice.token_ids) > 1 and all(predictions)):
            raise ValueError("tokens or their log-probabilities are missing")
        return cls(choice.prompt_token_ids, choice.token_ids, predictions)

    def after_first_token(self) -> "Answer":
        """The same run, as the answer to a prompt that includes its first token."""
        return Answer(self.prompt + self.tokens[:1], self.tokens[1:], self.predictions[1:])


def distance(ours: Answer, theirs: Answer) -> float:
    """The mean difference between the log-probabilities of the likeliest tokens, in nats.

    The chosen tokens are not compared: rounding changes them at a near tie, and wrong KV often
    does not. Once they differ, the two runs have different contexts, so the comparison ends there.
    """
    differences = []
    for position, pair in enumerate(zip(ours.predictions, theirs.predictions, strict=False)):
        differences.append(_difference(*pair))
        if ours.tokens[position] != theirs.tokens[position]:
            break
    return fmean(differences)


def _difference(ours: Prediction, theirs: Prediction) -> float:
    """A lower bound on the mean difference between two predictions.

    A token that one list lacks is taken to be as likely as that list's last, which is the most that
    it can be. So a near tie for the last place adds next to nothing.
    """
    our_last, their_last = min(ours.values()), min(theirs.values())
    gaps = [abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys()]
    gaps += [max(ours[token] - their_last, 0) for token in ours.keys() - theirs.keys()]
    gaps += [max(theirs[token] - our_last, 0) for token in theirs.keys() - ours.keys()]
    return fmean(gaps)
