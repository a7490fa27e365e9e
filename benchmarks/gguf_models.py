"""Llama-shaped models with random weights, for transformers and for llama.cpp alike."""

import ctypes
from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
import transformers

# Width, feed-forward width, layers, heads, key heads and vocabulary, as in SmolLM2 and Llama 3.2.
SHAPES = {
    "135M": (576, 1536, 30, 9, 3, 49152),
    "360M": (960, 2560, 32, 15, 5, 49152),
    "1B": (2048, 8192, 16, 32, 8, 128256),
}
# The same for Mixtral's architecture, and then the experts and how many of them a token takes.
MIXTURES = {
    "32 experts": (1024, 512, 12, 16, 8, 49152, 32, 8),
    "8 experts": (1024, 3584, 8, 16, 4, 32000, 8, 2),
}
CONTEXT = 2304


def random_llama(name: str, dtype: torch.dtype) -> transformers.PreTrainedModel:
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    keys += " vocab_size num_local_experts num_experts_per_tok"
    sizes = dict(zip(keys.split(), (SHAPES | MIXTURES)[name], strict=False))
    kind = transformers.MixtralConfig if name in MIXTURES else transformers.LlamaConfig
    config = kind(**sizes, tie_word_embeddings=True, max_position_embeddings=CONTEXT)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    noise = torch.randn(1 << 20) * 0.02  # drawing a billion numbers would take longer than the race
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)]) if weight.dim() > 1 else part.fill_(1)
    return model.eval()


def write_gguf(name: str, kind: str, path: Path) -> None:
    """As llama.cpp's quantizer does it, the tied head of a Q4_0 model is wider: here Q8_0."""
    width, inner, layers, heads, key_heads, vocabulary, *experts = (SHAPES | MIXTURES)[name]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")

    if experts:
        writer.add_expert_count(experts[0])
        writer.add_expert_used_count(experts[1])

    def matrix(label: str, *shape: int, kind: str = kind) -> None:
        stored = gguf.GGMLQuantizationType[kind]
        some = gguf.quantize(np.random.randn(64, shape[-1]).astype("f4") * 0.02, stored)
        values = np.tile(some, (*shape[:-2], shape[-2] // 64, 1))
        writer.add_tensor(f"{label}.weight", values, raw_dtype=stored)

    matrix("token_embd", vocabulary, width, kind="Q8_0" if kind == "Q4_0" else kind)
    writer.add_tensor("output_norm.weight", np.ones(width, "f4"))
    keys = width // heads * key_heads
    shapes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    shapes |= {"attn_output": (width, width)}
    for label, shape in {
        "gate": (inner, width),
        "up": (inner, width),
        "down": (width, inner),
    }.items():
        shapes[f"ffn_{label}" + "_exps" * bool(experts)] = (*experts[:1], *shape)
    for layer in range(layers):
        for label, shape in shapes.items():
            matrix(f"blk.{layer}.{label}", *shape)
        if experts:
            router = np.random.randn(experts[0], width).astype("f4") * 0.02
            writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
        for label in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{label}.weight", np.ones(width, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """Its C interface, with its defaults, and nothing in the loop but the choice of a token."""

    def __init__(self, path: Path) -> None:
        threads = torch.get_num_threads()
        self.quiet: Callable[..., None] = llama_cpp.llama_log_callback(lambda *_: None)
        llama_cpp.llama_log_set(self.quiet, ctypes.c_void_p())
        self.model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = CONTEXT
        parameters.n_threads = parameters.n_threads_batch = threads
        self.context = llama_cpp.llama_init_from_model(self.model, parameters)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(
            llama_cpp.llama_model_get_vocab(self.model)
        )

    def feed(self, tokens: list[int]) -> int:
        """Returns the likeliest next token."""
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama.cpp failed")
        logits = llama_cpp.llama_get_logits_ith(self.context, -1)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())

    def keep(self, length: int) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, length, -1)

    def close(self) -> None:
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)
