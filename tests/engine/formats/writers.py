"""Each writer saves a model in one format, and leaves in the model the weights that the format's library unpacks."""

import copy
from functools import partial

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, FP8BlockDequantizer
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.engine.models.folders import SIZES, edit, randomise

# No size is a multiple of 64, so that blocks and large groups are cut short.
UNEVEN = SIZES | {"vocab_size": 401, "hidden_size": 160, "intermediate_size": 288, "num_attention_heads": 5}
UNEVEN |= {"num_key_value_heads": 1}


def small_model(model_type="llama", **config):
    return randomise(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **UNEVEN | config))).eval()


def change_tensors(folder, change):
    """`change` gives tensors to add or replace, and None for those to leave out."""
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors |= change(tensors)
    save_file({name: x.contiguous() for name, x in tensors.items() if x is not None}, folder / "model.safetensors")


def group(bits, kind="int", inputs=None, targets=("Linear",), **weights):
    """One of compressed-tensors' config_groups."""
    inputs = inputs and {"num_bits": 8, "type": kind} | inputs
    return {
        "targets": list(targets),
        "weights": {"num_bits": bits, "type": kind, **weights},
        "input_activations": inputs,
    }


def compressed(model, folder, groups, ignore=("lm_head",), **options):
    quantized, named = copy.deepcopy(model), {f"group_{number}": each for number, each in enumerate(groups)}
    config = QuantizationConfig.model_validate({"config_groups": named, "ignore": list(ignore), **options})
    apply_quantization_config(quantized, config, show_progress=False)
    for module in quantized.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _calibrate(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(quantized)
    compressor.compress_model(quantized)
    quantized.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(quantized)
    unpacked = quantized.state_dict()
    model.load_state_dict({name: unpacked[name].float() for name in model.state_dict()})


def _calibrate(module, args):
    """Scales and zero points differ from group to group, so that a mistake in their order shows."""
    for name, each in module.named_parameters(recurse=False):
        if name.endswith("_scale"):
            each.data = 0.5 + torch.rand(each.shape)
    if not args:
        return
    most = {("int", 4): 7, ("int", 8): 127, ("float", 4): 6, ("float", 8): 448}[args.type, args.num_bits]
    module.weight_scale.data *= 3 * module.weight.std() / most
    if (args.type, args.num_bits) == ("float", 4):
        module.weight_scale.data = module.weight_scale.log2().round().exp2()
    if not args.symmetric:
        module.weight_zero_point.data = torch.randint(-most // 3, most // 3, module.weight_scale.shape).to(torch.int8)


def _by_module(model, folder, config, pack, skip=("lm_head", "vision_model", "connector")):
    """`pack` gives a linear module's tensors by their endings, and the weight that they stand for."""
    changes = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not any(each in name for each in skip):
            parts, module.weight.data = pack(name, *module.weight.shape)
            changes |= {f"{name}.weight": None} | {f"{name}.{ending}": each for ending, each in parts.items()}
    model.save_pretrained(folder)
    change_tensors(folder, lambda saved: changes | {name: saved[name] for name in changes if _is_bias(name, saved)})
    edit(folder / "config.json", quantization_config=config)


def _is_bias(name, saved):
    return name.endswith(".bias") and name in saved


def _scales(shape, inputs, spread):
    return (0.5 + torch.rand(shape)) / spread / inputs**0.5


def fp8(model, folder, block=None, by_line=False, scale="weight_scale_inv", **config):
    def pack(name, outputs, inputs):
        lines, columns = block or (1 if by_line else outputs, inputs)
        scales = _scales((-(-outputs // lines), -(-inputs // columns)), inputs, 100)
        scales = scales.log2().round().exp2().to(torch.float8_e8m0fnu) if "scale_fmt" in config else scales
        codes = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
        if outputs % lines or inputs % columns:  # which transformers cannot unpack
            unpacker = FP8BlockDequantizer(weight_block_size=block, dtype=torch.float32)
            weight = unpacker._create_dequantized_weight(codes, scales).contiguous()
        else:
            weight = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        parts = {"weight": codes, scale: scales if block or by_line else scales.view(())}
        return parts | ({"input_scale": torch.ones(())} if config.get("activation_scheme") == "static" else {}), weight

    _by_module(model, folder, {"quant_method": "fp8", "weight_block_size": block} | config, pack)


def awq(model, folder, group_size=32):
    converter = AutoAWQConverter(group_size=group_size)
    (scheme,) = converter.update_config(None).config_groups.values()

    def pack(name, outputs, inputs):
        words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32)
        parts = {"qweight": words((inputs, outputs // 8)), "qzeros": words((inputs // group_size, outputs // 8))}
        parts["scales"] = _scales((inputs // group_size, outputs), inputs, 7).half()
        converted = converter.process({f"x.{ending}": each for ending, each in parts.items()})
        state = {key.removeprefix("x."): each for key, each in converted.items()}
        state["weight_scale"] = state["weight_scale"].float()
        return parts, PackedQuantizationCompressor.decompress(state, scheme)["weight"]

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    _by_module(model, folder, config | {"modules_to_not_convert": None}, pack)


def gptq(model, folder, skip=("lm_head",), **settings):
    """No library for it is light enough for these tests, so this follows the format's definition."""
    config = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False} | settings

    def pack(name, outputs, inputs):
        own = config | next((each for key, each in config.get("dynamic", {}).items() if key.split("*")[-1] in name), {})
        bits, size = own["bits"], inputs if own["group_size"] == -1 else own["group_size"]
        order = (torch.randperm(inputs) if own["desc_act"] else torch.arange(inputs)) // size
        codes, grid = torch.randint(2**bits, (inputs, outputs)), (-(-inputs // size), outputs)
        zeros = torch.full(grid, 2 ** (bits - 1)) if own["sym"] else torch.randint(2**bits, grid)
        scales = _scales(grid, inputs, 2 ** (bits - 1)).half()
        stored = zeros if own.get("checkpoint_format") == "gptq_v2" else zeros - 1
        parts = {"qweight": _words(codes.T, bits).T, "qzeros": _words(stored, bits), "scales": scales}
        parts |= {"g_idx": order.int(), "bias": torch.zeros(outputs).half()}
        return parts, ((codes - zeros[order]) * scales[order].float()).T.contiguous()

    _by_module(model, folder, config, pack, skip)


def _words(values, bits):
    """A sum, so that -1 borrows from its neighbour as it does in GPTQModel."""
    values = torch.nn.functional.pad(values, (0, -values.shape[1] % (32 // bits)))
    return (values.unflatten(1, (-1, 32 // bits)) * 2 ** torch.arange(0, 32, bits)).sum(2).int()


TOKENS, STATIC = {"strategy": "token", "dynamic": True}, {"strategy": "tensor"}
MIXED = [
    group(4, group_size=32),
    group(8, "float", TOKENS, ["re:.*[kv]_proj$"], strategy="channel"),
    group(8, targets=["model.layers.0.self_attn.v_proj", "Embedding"], group_size=16, symmetric=False),
]
WRITERS = {
    "fp8-tensor": partial(fp8, scale="weight_scale", activation_scheme="static"),
    "fp8-blocks": partial(fp8, block=[16, 32], scale_fmt="ue8m0"),
    "fp8-ragged-blocks": partial(fp8, block=[128, 128], fmt="e4m3", activation_scheme="dynamic"),
    "fbgemm": partial(fp8, by_line=True, scale="weight_scale", quant_method="fbgemm_fp8", activation_scale_ub=1200.0),
    "compressed-fp8-tensor": partial(compressed, groups=[group(8, "float", STATIC)]),
    "compressed-fp8-channel": partial(compressed, groups=[group(8, "float", TOKENS, strategy="channel")], ignore=[]),
    "compressed-fp8-blocks": partial(
        compressed, groups=[group(8, "float", strategy="block", block_structure=[128, 128])]
    ),
    "compressed-w8a8": partial(compressed, groups=[group(8, "int", TOKENS, strategy="channel")]),
    "compressed-w8a8-zeros": partial(
        compressed, groups=[group(8, "int", STATIC | {"symmetric": False}, strategy="channel", symmetric=False)]
    ),
    "compressed-w8a16": partial(compressed, groups=[group(8, strategy="channel")]),
    "compressed-w4a16": partial(compressed, groups=[group(4, group_size=32, actorder="weight")]),
    "compressed-w4a16-zeros": partial(compressed, groups=[group(4, group_size=32, symmetric=False)], ignore=[]),
    "compressed-w4a8": partial(
        compressed, groups=[group(4, "int", TOKENS, group_size=32) | {"format": "int-quantized"}]
    ),
    "compressed-mixed": partial(compressed, groups=MIXED, ignore=["lm_head", "re:.*1.mlp.up"]),
    "compressed-mxfp4": partial(compressed, groups=[group(4, "float", group_size=32, scale_dtype="torch.uint8")]),
    "awq": awq,
    "gptq": partial(gptq, group_size=128),
    "gptq-zeros-ordered": partial(gptq, group_size=64, sym=False, desc_act=True, skip=()),
    "gptq-v2": partial(gptq, sym=False, checkpoint_format="gptq_v2"),
    "gptq-8-bits-whole-lines": partial(gptq, bits=8, group_size=-1, sym=False, desc_act=True),
    "gptq-dynamic": partial(
        gptq, dynamic={"-:.*o_proj": {}, "+:.*up_proj": {"bits": 8, "group_size": 16}}, skip=("lm_head", "o_proj")
    ),
}


def written(folder, name, model=None):
    """The float model that the folder stands for."""
    model = model or small_model()
    WRITERS[name](model, folder)
    return model
