import pytest

from engine.bench.shapes import SHAPES
from engine.config import EngineConfig
from engine.core.loading import Checkpoint
from engine.core.startup import start
from engine.devices.profiles import PROFILES
from engine.devices.simulated import SimulatedDevice
from engine.errors import DegasError
from engine.layers.weights import no_weights
from tests.engine.scenarios import BLOCKING, assert_nothing_held, assert_same, play, scenario, tiny_core, undisturbed


def test_a_steps_time_is_the_tables_interpolated_plus_its_prompt_tokens():
    card = PROFILES["rtx3090"]
    milliseconds = [1000 * card.forward_seconds(streams, streams) for streams in (1, 8, 20, 32, 56)]
    assert milliseconds == pytest.approx([4.87, 6.66, 8.45, 10.24, 13.82])
    assert 1000 * card.forward_seconds(1, 101) == pytest.approx(4.87 + 100 * 0.06)


def llama_8b(**settings):
    config = EngineConfig("llama-8b", device="simulated", **settings)
    return start(config, checkpoint=Checkpoint(SHAPES["llama-8b"], no_weights))


@pytest.mark.parametrize(("card", "memory"), [("rtx3090", 24 * 2**30), ("b200", 180e9)])
def test_the_kv_cache_is_what_the_card_would_hold_beside_the_weights(card, memory):
    cache_bytes = llama_8b(gpu_profile=card).info.kv_cache_tokens * 128 * 1024
    assert 0 < 0.9 * memory - 2 * 8.03e9 - cache_bytes < 1e9


def test_a_model_that_the_card_could_not_hold_is_refused():
    with pytest.raises(DegasError, match="24 GiB"):
        llama_8b(dtype="float32")


def test_simulated_tokens_obey_masks_and_do_not_depend_on_the_schedule():
    traffic = scenario(1)
    cores = [tiny_core(SimulatedDevice(PROFILES["b200"]), **settings) for settings in (traffic.settings, BLOCKING)]
    replies = play(cores[0], traffic.arrivals)
    assert_same(replies, play(cores[1], undisturbed(traffic.arrivals)))
    assert not any(reply.error for reply in replies.values())
    assert any(arrival.request.params.grammar for arrival in traffic.arrivals)
    assert_nothing_held(cores[0])
