"""Where each number sits in the int32 buffers that the host and the kernels share. Floats are stored as bits.

The packed inputs of a step, with nothing between the parts:

    header   [HEADER]                 the four counts below
    entries  [entries, ENTRY]         one for each decode row or prompt chunk
    tokens   [tokens]                 token ids in the entries' order; a decode entry's is not read
    clears   [clears]                 rows whose penalty counts go back to zero, before the writes
    writes   [writes, 2]              (index into the flat row table, value); no index twice

A row of the row table: the settings, then biases and bans, its page table, and one count for each token.
"""

PAGE_TOKENS = 16

# The header.
NUM_ENTRIES, NUM_TOKENS, NUM_CLEARS, NUM_WRITES = range(4)
HEADER = 4

# An entry runs COUNT tokens of ROW from position START. They lie at OFFSET among the step's tokens.
# MASK is its line in the slot's masks. ACTION is SAMPLE, NOTHING, or a token id whose logprob is wanted.
ROW, START, COUNT, OFFSET, ACTION, MASK = range(6)
ENTRY = 6
FROM_ROW = -1  # as START: a decode entry, whose position and token are the row's LENGTH and LAST_TOKEN
SAMPLE, NOTHING = -1, -2
NO_MASK = -1

# A row's settings.
LAST_TOKEN = 0  # written by the sampler
LENGTH = 1  # written by the sampler: the position of LAST_TOKEN
TEMPERATURE = 2  # float; 0 is greedy
TOP_K = 3  # 0 is off
TOP_P = 4  # float; 1 is off
MIN_P = 5  # float; 0 is off
SEED_LOW, SEED_HIGH = 6, 7
PENALISED = 8  # 1 if the next three apply and the row's counts are kept
PRESENCE, FREQUENCY, REPETITION = 9, 10, 11  # floats
LOGPROBS = 12  # how many top logprobs to report beside the chosen token's; -1 reports none at all
NUM_BIASES = 13
NUM_BANS = 14
BANNED_UNTIL = 15  # the bans hold for tokens at positions below this
BIDIRECTIONAL = 16  # positions below this all attend to each other
LOCATES = 17  # 1 if the region heads give values to the row's coordinate and size tokens
STATE = 18  # of its automaton, written by `locate`; 0 is none
SETTINGS = 32

MAX_BIASES = 1024
MAX_BANS = 128
BIAS_IDS = SETTINGS  # distinct
BIAS_VALUES = BIAS_IDS + MAX_BIASES  # floats
BAN_IDS = BIAS_VALUES + MAX_BIASES
PAGES = BAN_IDS + MAX_BANS

IN_PROMPT = 1 << 30  # set in a token's count if the prompt holds it; the bits below count the reply's uses
BANNED = -1e30  # finite, so that a mask which allows only banned tokens still wins

MAX_LOGPROBS = 20

# Ids above any vocabulary, for what is fed forward but is not a token of the model's.
FEATURE_IDS = 1 << 22  # plus a line of the table of image features
COORDINATE_IDS = 1 << 24  # plus a bin: the value is bin / BINS
SIZE_IDS = 1 << 25  # plus width's bin * BINS + height's: each value is 2 ** (10 * bin / (BINS - 1) - 10)
BINS = 1024


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def mask_words(vocab: int) -> int:
    """A mask allows token t if bit t % 32 of word t // 32 is set."""
    return -(-vocab // 32)


def counts_column(max_len: int) -> int:
    return PAGES + _aligned(pages_for(max_len))


def row_width(max_len: int, vocab: int) -> int:
    return counts_column(max_len) + _aligned(vocab)


def _aligned(words: int) -> int:
    return -(-words // 16) * 16
