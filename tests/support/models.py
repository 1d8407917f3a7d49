"""Tiny random models of every architecture that the tests cover, and one tokenizer that fits them all."""

import copy
import functools
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, BitNetQuantConfig, PreTrainedTokenizerFast
from transformers.integrations.bitnet import replace_with_bitnet_linear

VOCAB_SIZE = 384
PAD_ID, START_OF_TURN_ID, END_OF_TURN_ID = 0, 1, 2

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_MERGES_FROM = """
user assistant system What is the colour of the sky? The answer is that it depends on the time of the day.
How many apples are there in the basket? There are three apples, and one of them is green with a red side.
Question: when does the shop open? Answer: the shop opens in the morning and closes late in the evening.
This document describes a model that learns from text, and the reasons for training it with general data.
"""

_TOKENS = {
    "vocab_size": VOCAB_SIZE,
    "pad_token_id": PAD_ID,
    "bos_token_id": START_OF_TURN_ID,
    "eos_token_id": END_OF_TURN_ID,
}
_DENSE = _TOKENS | {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,  # Large enough that a fault in attention moves the logits visibly.
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GEMMA = _DENSE | {
    "sliding_window": 8,
    "query_pre_attn_scalar": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}

_CONFIGS = {
    "llama": _DENSE,
    "mistral": _DENSE | {"sliding_window": 8},
    "gpt2": _TOKENS
    | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 1024, "initializer_range": 0.1}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": _GEMMA | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "qwen3_moe": _DENSE | _EXPERTS,
    "deepseek_v4": _TOKENS
    | {
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "sliding_window": 8,
        "num_attention_heads": 4,
        "head_dim": 16,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 8,
        "index_n_heads": 4,
        "index_head_dim": 8,
        "index_topk": 4,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "max_position_embeddings": 65536,
        "initializer_range": 0.1,
    },
    "bitnet": _DENSE,
    # The hybrid: a recurrent layer (gated delta rule), then an attention layer.
    "qwen3_next": _DENSE
    | _EXPERTS
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": {
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 16,
            "patch_size": 8,
            "vision_use_head": False,
        },
        "mm_tokens_per_image": 4,
        "boi_token_index": VOCAB_SIZE - 3,
        "eoi_token_index": VOCAB_SIZE - 2,
        "image_token_index": VOCAB_SIZE - 1,
        "initializer_range": 0.1,
    },
}

ARCHITECTURES = tuple(_CONFIGS)
HYBRID = "qwen3_next"


def tiny_config(arch="llama", **config):
    made = AutoConfig.for_model(arch, **copy.deepcopy(_CONFIGS[arch] | config))
    if arch == "bitnet" and "quantization_config" not in config:
        made.quantization_config = BitNetQuantConfig(linear_class="autobitlinear", quantization_mode="online").to_dict()
    return made


def tiny_model(arch="llama", *, seed=0, **config):
    """A random fp32 model in evaluation mode. The same arguments give the same weights.

    `bitnet` has ternary layers, whose quantisers transformers compiles at first use: run it under
    `torch.compiler.set_stance("force_eager")` to save the wait.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        # Only eager attention applies Gemma 2's cap on attention scores.
        attention = {"attn_implementation": "eager"} if arch == "gemma2" else {}
        model = AutoModelForCausalLM.from_config(tiny_config(arch, **config), **attention)
        vary_constants(model)
    if arch == "bitnet" and "quantization_config" not in config:
        weights = model.state_dict()
        quantization = BitNetQuantConfig(linear_class="autobitlinear", quantization_mode="online")
        replace_with_bitnet_linear(model, ["lm_head"], quantization)
        model.load_state_dict(weights, assign=True)
    return model.eval()


@torch.no_grad()
def vary_constants(model):
    """Norm weights, biases and routing tables start as constants, which would hide a tensor that was never loaded."""
    for parameter in model.parameters():
        if (parameter == parameter.flatten()[0]).all():
            parameter.add_(0.1 * torch.randn_like(parameter))
    for name, buffer in model.named_buffers():
        if name.endswith("tid2eid"):
            scores = torch.rand(len(buffer), model.config.n_routed_experts)
            buffer.copy_(scores.topk(buffer.shape[1]).indices)


def tiny_tokenizer():
    """A byte-level BPE of at most VOCAB_SIZE tokens with a ChatML template. It adds no BOS."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained_tokenizer()),
        pad_token="<|endoftext|>",
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=CHATML,
    )


@functools.cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 3,  # The last three ids are Gemma 3's image tokens.
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_MERGES_FROM], trainer)
    return tokenizer.to_str()


def save_tiny_model(folder, arch="llama", *, dtype=torch.float32, **config):
    """Write `tiny_model(arch, **config)` and the tokenizer as a model folder, and return that folder."""
    tiny_model(arch, **config).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)
