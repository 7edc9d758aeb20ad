"""A few real steps at start-up. They warm every path, and on a GPU they check the graphs against eager."""

from engine.errors import DegasError
from engine.pipeline.loop import Loop
from engine.request import Request, SamplingParams

_TOLERANCE = 0.25  # in logprob; the batches are identical, so only a library's choice of algorithm can differ


def rehearse(loop: Loop) -> list[float]:
    """The logprobs of a fixed reply to a fixed prompt: a mixed step, then a decode step in each slot."""
    info = loop.info
    reply = min(3, info.max_model_len - 1)
    prompt = [(7 + 31 * index) % info.vocab for index in range(min(20, info.max_model_len - reply))]
    params = SamplingParams(max_tokens=reply, allowed_token_ids=prompt[:1], ignore_eos=True, logprobs=1)
    loop.add(Request(0, prompt, params))
    logprobs = []
    while loop.has_work:
        if results := loop.tick():
            logprobs += [value for each in results.logprobs.values() for value in (each.logprob, each.top[0][1])]
    return logprobs


def check_graphs(replayed: Loop, eager: Loop) -> None:
    # Graphs go first, so that a replay which writes nothing cannot pass on what eager left in the buffers.
    pairs = zip(rehearse(replayed), rehearse(eager), strict=True)
    for index, (got, expected) in enumerate(pairs):
        if abs(got - expected) > _TOLERANCE:
            step = "prefill" if index < 2 else "decode"
            raise DegasError(
                f"self-check failed: the {step} graph gave a logprob of {got:.3f} where the same kernels, launched "
                f"one by one, gave {expected:.3f}; --enforce-eager goes on without graphs"
            )
