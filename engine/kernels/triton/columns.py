"""`engine.layout` as Triton constants.

Kernels import these by name. Triton's cache on disk is keyed by the constants that a kernel names, but not by
those it reaches through a module, so `layout.ROW` in a kernel would outlive a change to the layout.
"""

import triton.language as tl

from engine import layout

PAGE_TOKENS = tl.constexpr(layout.PAGE_TOKENS)
NUM_ENTRIES = tl.constexpr(layout.NUM_ENTRIES)
NUM_TOKENS = tl.constexpr(layout.NUM_TOKENS)
NUM_CLEARS = tl.constexpr(layout.NUM_CLEARS)
NUM_WRITES = tl.constexpr(layout.NUM_WRITES)
HEADER = tl.constexpr(layout.HEADER)
ROW = tl.constexpr(layout.ROW)
START = tl.constexpr(layout.START)
COUNT = tl.constexpr(layout.COUNT)
OFFSET = tl.constexpr(layout.OFFSET)
ACTION = tl.constexpr(layout.ACTION)
MASK = tl.constexpr(layout.MASK)
ENTRY = tl.constexpr(layout.ENTRY)
FROM_ROW = tl.constexpr(layout.FROM_ROW)
SAMPLE = tl.constexpr(layout.SAMPLE)
NOTHING = tl.constexpr(layout.NOTHING)
NO_MASK = tl.constexpr(layout.NO_MASK)
LAST_TOKEN = tl.constexpr(layout.LAST_TOKEN)
LENGTH = tl.constexpr(layout.LENGTH)
TEMPERATURE = tl.constexpr(layout.TEMPERATURE)
TOP_K = tl.constexpr(layout.TOP_K)
TOP_P = tl.constexpr(layout.TOP_P)
MIN_P = tl.constexpr(layout.MIN_P)
SEED_LOW = tl.constexpr(layout.SEED_LOW)
SEED_HIGH = tl.constexpr(layout.SEED_HIGH)
PENALISED = tl.constexpr(layout.PENALISED)
PRESENCE = tl.constexpr(layout.PRESENCE)
FREQUENCY = tl.constexpr(layout.FREQUENCY)
REPETITION = tl.constexpr(layout.REPETITION)
LOGPROBS = tl.constexpr(layout.LOGPROBS)
NUM_BIASES = tl.constexpr(layout.NUM_BIASES)
NUM_BANS = tl.constexpr(layout.NUM_BANS)
BANNED_UNTIL = tl.constexpr(layout.BANNED_UNTIL)
MAX_BIASES = tl.constexpr(layout.MAX_BIASES)
MAX_BANS = tl.constexpr(layout.MAX_BANS)
BIAS_IDS = tl.constexpr(layout.BIAS_IDS)
BIAS_VALUES = tl.constexpr(layout.BIAS_VALUES)
BAN_IDS = tl.constexpr(layout.BAN_IDS)
PAGES = tl.constexpr(layout.PAGES)
IN_PROMPT = tl.constexpr(layout.IN_PROMPT)
BANNED = tl.constexpr(layout.BANNED)
MAX_LOGPROBS = tl.constexpr(layout.MAX_LOGPROBS)
