"""EAGLE-3 and DFlash in plain torch, with no cache, on tensors under their published names. Both can be trained.

Tensors of tokens are [batch, tokens, ...]. `hidden` is transformers' hidden_states: the input of each layer in turn.
"""

import json
from collections import defaultdict

import torch
from safetensors.torch import save_file
from torch.nn import functional

HEADS, KV_HEADS, HEAD_DIM, INNER, THETA, EPS = 6, 2, 16, 80, 500.0, 1e-4


class PlainSpeculator:
    """A tensor is drawn when it is first used, so a checkpoint holds just what the forward reads."""

    def __init__(self, target, size=None, draft_vocab=None, own_embedding=False, own_head=False, bias=False):
        self.target, self.size, self.bias = target, size or target.config.hidden_size, bias
        self.vocab, self.weights, self._generator = target.config.vocab_size, {}, torch.Generator().manual_seed(1)
        self.own_embedding, self.own_head = own_embedding or size, own_head or draft_vocab or size
        self.ids = torch.randperm(self.vocab, generator=self._generator)[:draft_vocab].sort().values
        self.layer_config = {
            "vocab_size": self.vocab,
            "hidden_size": self.size,
            "intermediate_size": INNER,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "rope_theta": THETA,
            "rms_norm_eps": EPS,
            "max_position_embeddings": 8,
            "attention_bias": bias,
        }

    def save(self, folder):
        self.next_logits(torch.tensor([1, 2, 3]), torch.tensor([4]))
        tensors = {name: weight.detach() for name, weight in self.weights.items()}
        if len(self.ids) < self.vocab:
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(self.vocab), self.ids)
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config()))
        return folder

    def hidden(self, tokens):
        with torch.no_grad():
            return self.target.model(tokens, output_hidden_states=True).hidden_states

    def train(self, texts, start, steps):
        """To continue each of `texts` from any position after `start`."""
        hidden, generator = self.hidden(texts), torch.Generator().manual_seed(0)
        self.next_logits(torch.tensor([1, 2, 3]), torch.tensor([4]))
        weights, moments = list(self.weights.values()), defaultdict(float)
        for step in range(1, steps + 1):  # RMSprop; importing torch's optimisers would take longer than this does
            lines = torch.randint(len(texts), (32,), generator=generator)
            logits, wanted = self.exercise(texts[lines], [each[lines] for each in hidden], start, step)
            loss = functional.cross_entropy(logits.flatten(0, 1), wanted.flatten())
            for index, slope in enumerate(torch.autograd.grad(loss, weights)):
                moments[index] = 0.9 * moments[index] + 0.1 * slope.square()
                weights[index].data -= 0.01 * (1 - step / steps) * slope / (moments[index].sqrt() + 1e-8)
        return self

    def weight(self, name, *shape):
        if name not in self.weights:
            drawn = torch.randn(shape, generator=self._generator)
            drawn = drawn * shape[1] ** -0.5 if len(shape) == 2 else 0.3 * drawn + ("norm" in name)
            self.weights[name] = drawn.requires_grad_()
        return self.weights[name]

    def linear(self, x, name, outputs, biased=False):
        bias = self.weight(f"{name}.bias", outputs) if biased else None
        return functional.linear(x, self.weight(f"{name}.weight", outputs, x.shape[-1]), bias)

    def norm(self, x, name):
        return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weight(f"{name}.weight", x.shape[-1])

    def embed(self, tokens):
        if self.own_embedding:
            return self.weight("embed_tokens.weight", self.vocab, self.size)[tokens]
        return self.target.model.embed_tokens(tokens)

    def logits(self, normed):
        """By the target's ids."""
        if not self.own_head:
            return self.target.lm_head(normed)
        whole = torch.full((*normed.shape[:-1], self.vocab), -torch.inf)
        return whole.index_copy(-1, self.ids, self.linear(normed, "lm_head", len(self.ids)))

    def attention(self, asking, seen, at, qk_norm, causal):
        """`asking` are the last positions of `seen`."""

        def heads(x, part, count):
            each = self.linear(x, f"{at}.{part}_proj", count * HEAD_DIM, self.bias).unflatten(-1, (count, -1))
            if part != "v":
                each = self.norm(each, f"{at}.{part}_norm") if qk_norm else each
                positions = torch.arange(seen.shape[1])[-x.shape[1] :]
                angles = torch.outer(positions, THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))[:, None]
                (first, second), cos, sin = each.chunk(2, dim=-1), angles.cos(), angles.sin()
                each = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
            return each.transpose(1, 2)

        qkv = heads(asking, "q", HEADS), heads(seen, "k", KV_HEADS), heads(seen, "v", KV_HEADS)
        attended = functional.scaled_dot_product_attention(*qkv, is_causal=causal, enable_gqa=True)
        return self.linear(attended.transpose(1, 2).flatten(2), f"{at}.o_proj", self.size, self.bias)

    def with_mlp(self, x, at):
        normed = self.norm(x, f"{at}.post_attention_layernorm")
        gate, up = (self.linear(normed, f"{at}.mlp.{part}_proj", INNER) for part in ("gate", "up"))
        return x + self.linear(functional.silu(gate) * up, f"{at}.mlp.down_proj", self.size)


class PlainEagle3(PlainSpeculator):
    method = "eagle3"

    def __init__(self, target, library=False, model_type="llama", taps=None, options=(), **sizes):
        super().__init__(target, **sizes)
        self.library, self.model_type, self.taps, self.options = library, model_type, taps, options

    def config(self):
        layers = self.layer_config | {"model_type": self.model_type, "num_hidden_layers": 1}
        own = dict.fromkeys(self.options, True) | {"draft_vocab_size": len(self.ids)}
        own["target_hidden_size"] = self.target.config.hidden_size
        if self.library:
            own = {"norm_before_residual": False, "eagle_aux_hidden_state_layer_ids": self.taps} | own
            return own | {"speculators_model_type": "eagle3", "transformer_layer_config": layers}
        if self.taps:
            own["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [each - 1 for each in self.taps]}
        return own | layers | {"architectures": ["LlamaForCausalLM"]}

    def fused(self, hidden):
        depth = self.target.config.num_hidden_layers
        parts = [hidden[layer] for layer in self.taps or (2, depth // 2, depth - 3)]
        if "fc_norm" in self.options:
            parts = [self.norm(part, f"fc_norm.{index}") for index, part in enumerate(parts)]
        joined = torch.cat(parts, dim=-1)
        return self.linear(
            self.norm(joined, "input_norm") if "norm_before_fc" in self.options else joined, "fc", self.size
        )

    def forward(self, states, following):
        """The next states, and the logits for the tokens after `following`."""
        at = "layers.0" if self.library else "midlayer"
        normed = self.norm(states, f"{at}.hidden_norm")
        pairs = torch.cat([self.norm(self.embed(following), f"{at}.input_layernorm"), normed], dim=-1)
        x = normed if "norm_before_residual" in self.options else states
        x = self.with_mlp(x + self.attention(pairs, pairs, f"{at}.self_attn", self.model_type == "qwen3", True), at)
        out = self.norm(x, "norm")
        return out if "norm_output" in self.options else x, self.logits(out)

    def next_logits(self, tokens, drafts):
        """[drafts, vocab]: the logits from which each of `drafts` is drawn, after `tokens` and those before it."""
        states, following, lines = self.fused(self.hidden(tokens[None, :-1])), tokens[None, 1:], []
        for draft in drafts:
            out, logits = self.forward(states, following)
            states, following = torch.cat([states, out[:, -1:]], dim=1), torch.cat([following, draft.view(1, 1)], dim=1)
            lines.append(logits[0, -1])
        return torch.stack(lines)

    def exercise(self, texts, hidden, start, step):
        _, logits = self.forward(self.fused(hidden)[:, :-2], texts[:, 1:-1])
        return logits[:, start - 1 :], texts[:, start + 1 :]


class PlainDFlash(PlainSpeculator):
    method = "dflash"
    MASK = 261

    def __init__(self, target, library=False, layers=2, block=5, taps=(3, 1), **sizes):
        super().__init__(target, **sizes)
        self.library, self.layers, self.block, self.taps = library, layers, block, taps

    def config(self):
        layers = self.layer_config | {"model_type": "qwen3", "num_hidden_layers": self.layers}
        own = {"block_size": self.block, "architectures": ["DFlashDraftModel"]}
        if self.library:
            own |= {"mask_token_id": self.MASK, "aux_hidden_state_layer_ids": self.taps}
            own |= {"draft_vocab_size": len(self.ids)}
            return own | {"speculators_model_type": "dflash", "transformer_layer_config": layers}
        options = {"mask_token_id": self.MASK, "target_layer_ids": [each - 1 for each in self.taps]}
        return own | layers | {"dflash_config": options, "num_target_layers": self.target.config.num_hidden_layers}

    def forward(self, hidden, last, masks):
        """The logits of `masks` positions after `last`, the token that follows those of `hidden`."""
        joined = torch.cat([hidden[layer] for layer in self.taps], dim=-1)
        context = self.norm(self.linear(joined, "fc", self.size), "hidden_norm")
        x = self.embed(functional.pad(last[:, None], (0, masks), value=self.MASK))
        for at in (f"layers.{index}" for index in range(self.layers)):
            normed = self.norm(x, f"{at}.input_layernorm")
            seen = torch.cat([context, normed], dim=1)
            x = self.with_mlp(x + self.attention(normed, seen, f"{at}.self_attn", True, False), at)
        return self.logits(self.norm(x[:, 1:], "norm"))

    def next_logits(self, tokens, drafts):
        return self.forward(self.hidden(tokens[None, :-1]), tokens[-1:], len(drafts))[0]

    def exercise(self, texts, hidden, start, step):
        at = start + 7 * step % (texts.shape[1] - self.block + 1 - start)
        logits = self.forward([each[:, :at] for each in hidden], texts[:, at], self.block - 1)
        return logits, texts[:, at + 1 : at + self.block]
