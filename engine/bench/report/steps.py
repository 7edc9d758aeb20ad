"""Single kinds of step, at the sizes that other engines publish: decodes, verifications and prefills."""

import random
from itertools import count
from statistics import median

from engine.bench.figures import period
from engine.bench.report.document import Say
from engine.bench.report.scales import Scale
from engine.bench.shapes import decode_bytes
from engine.core.engine import EngineCore
from engine.protocol.request import Request, SamplingParams
from engine.protocol.results import StepTimes
from engine.protocol.spec import ModelSpec

_REPEATS = 5  # of a prefill
_VERIFICATIONS = 9  # at each depth. Few, since those that are accepted lengthen the context.


class Steps:
    def __init__(self, core: EngineCore, spec: ModelSpec, scale: Scale) -> None:
        self._core, self._spec, self._scale = core, spec, scale
        self._ids, self._random = count(2**40), random.Random(0)  # apart from the ids of any Streams
        core.loop.depth = 2

    def decodes(self, bandwidth: float | None, say: Say) -> None:
        say("Greedy decoding, with no prefill between the steps. No two streams share a page:")
        info = self._core.info
        for streams, context in self._scale.decodes:
            if context < self._spec.context:
                room = streams * min(context + self._scale.reply_tokens, info.max_model_len)
                if streams > info.max_num_seqs or context >= info.max_model_len or room > info.kv_cache_tokens:
                    say(f"{streams} streams of {context:,} tokens do not fit on this device.")
                else:
                    say(self._decode(streams, context, bandwidth))

    def prefills(self, say: Say) -> None:
        say("One prompt's steps, to its first token:")
        for cached, new in self._scale.prefills:
            if cached + new < self._core.info.max_model_len:
                prefix = self._tokens(cached)
                # The first run fills the cache.
                _, *runs = (self._run([prefix + self._tokens(new)], 0) for _ in range(1 + _REPEATS))
                seconds = median(sum(step.forward + step.sample for step in steps) for steps in runs)
                say({"cached tokens": cached, "new tokens": new, "ms": 1000 * seconds, "tokens/s": new / seconds})

    def verifications(self, say: Say) -> None:
        """The engine must have a drafter."""
        scale, info, (_, context) = self._scale, self._core.info, self._scale.decodes[0]
        say(
            f"Greedy steps after prompts of {context:,} tokens, with so many drafts for each stream. Every step, the "
            "plain one too, ends with ngram's lookup. Drafts pay where they give more tokens than the last column:"
        )
        for streams in scale.streams:
            room = streams * min(context + (1 + scale.drafts) * _VERIFICATIONS, info.max_model_len)
            if streams > info.max_num_seqs or room > info.kv_cache_tokens:
                say(f"{streams} streams of {context:,} tokens do not fit on this device.")
            else:
                self._verify([self._tokens(context) for _ in range(streams)], say)

    def _verify(self, prompts: list[list[int]], say: Say) -> None:
        policy, streams, plain = self._core.scheduler.policy, len(prompts), None
        assert policy
        policy.fixed = 0
        self._run(prompts, 0)  # from here on the prompts are cached, so all streams begin together
        for drafts in range(1 + self._scale.drafts):
            policy.fixed = drafts
            shape = streams, streams * (1 + drafts), streams * drafts
            steps = [s for s in self._run(prompts, _VERIFICATIONS) if (s.entries, s.tokens, s.drafts) == shape]
            if not steps:
                say(f"A step has no room for {drafts} drafts for each of {streams} streams.")
                return
            seconds = median(step.forward + step.sample for step in steps)
            plain = plain or seconds
            say(
                {
                    "streams": streams,
                    "drafts": drafts,
                    "step ms": 1000 * seconds,
                    "sampling and lookup ms": 1000 * median(step.sample for step in steps),
                    "times a plain step": seconds / plain,
                }
            )

    def _decode(self, streams: int, context: int, bandwidth: float | None) -> dict[str, str | float | None]:
        timed = self._scale.reply_tokens // 4
        steps = self._run([self._tokens(context) for _ in range(streams)], timed)
        # The first streams decode while the last are prefilled.
        reached, steps = sum(step.tokens for step in steps) / streams - timed / 2, steps[-timed:]
        seconds = median(map(period, steps))
        return {
            "streams": streams,
            "prompt tokens": context,
            "mean context": reached,
            "step ms": 1000 * seconds,
            "sampling ms": 1000 * median(step.sample for step in steps),
            "bubble %": 100 * sum(step.gap for step in steps) / sum(map(period, steps)),
            "tokens/s": median(step.entries for step in steps) / seconds,
            "% of bandwidth": bandwidth and 100 * decode_bytes(self._spec, streams, reached) / seconds / bandwidth,
        }

    def _run(self, prompts: list[list[int]], decodes: int) -> list[StepTimes]:
        """The steps until every prompt has its first token, and `decodes` more."""
        core, ids = self._core, [next(self._ids) for _ in prompts]
        params = SamplingParams(max_tokens=None if decodes else 1, temperature=0, ignore_eos=True)
        for id, prompt in zip(ids, prompts, strict=True):
            core.add(Request(id, prompt, params))
        core.timeline.recent.clear()
        waiting = set(ids)
        while waiting:
            waiting.difference_update(results.requests if (results := core.tick()) else ())
        for _ in range(decodes):
            core.tick()
        steps = list(core.timeline.recent)
        for id in ids:
            core.abort(id)
        while core.has_work:
            core.tick()
        return steps

    def _tokens(self, size: int) -> list[int]:
        return self._random.choices(range(self._core.info.vocab), k=size)
