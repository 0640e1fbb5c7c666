"""Small pretrained BERT models from the Hugging Face hub, as functions of their parameters.

BERT-Tiny (Turc et al., 2019) is fine-tuned as a masked language model on Shakespeare, and
all-MiniLM-L6-v2 (Reimers et al., Sentence Transformers) embeds sentences.
"""

import dataclasses
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments import datasets
from experiments.training import Task, split_validation

TINY_REPOSITORY, TINY_HEAD_COUNT = "google/bert_uncased_L-2_H-128_A-2", 2
MINILM_REPOSITORY, MINILM_HEAD_COUNT = "sentence-transformers/all-MiniLM-L6-v2", 12
MINILM_WIDTH, MINILM_BATCH_SIZE = 384, 64
TOKENIZER_REPOSITORY = "google-bert/bert-base-uncased"  # both models use this vocabulary
SEQUENCE_LENGTH, MASKED_TOKEN_COUNT = 32, 5


def encode_tokens(params: Any, tokens: jax.Array, head_count: int) -> jax.Array:
    """Returns the last hidden states (batch, length, width) for `tokens` (batch, length)."""

    def apply_output_layer(name: str, residual: jax.Array, hidden: jax.Array) -> jax.Array:
        projected = _apply_dense(params, f"{name}.dense", hidden)
        return _apply_layer_norm(params, name, residual + projected)

    words, positions, token_types = (
        params[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    x = words[tokens] + positions[: tokens.shape[1]] + token_types[0]
    x = _apply_layer_norm(params, "embeddings", x)
    depth = sum(name.endswith("query.bias") for name in params)
    head_shape = (*tokens.shape, head_count, -1)
    for layer in (f"encoder.layer.{index}" for index in range(depth)):
        query, key, value = (
            _apply_dense(params, f"{layer}.attention.self.{name}", x).reshape(head_shape)
            for name in ("query", "key", "value")
        )
        attention = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = apply_output_layer(f"{layer}.attention.output", x, attention)
        hidden = jax.nn.gelu(_apply_dense(params, f"{layer}.intermediate.dense", x))
        x = apply_output_layer(f"{layer}.output", x, hidden)
    return x


def embed_sentences(sentences: list[str]) -> np.ndarray:
    """Returns unit vectors (n_sentences, 384). Batches are grouped by length to avoid padding."""
    params, tokenizer = jax.device_put(_load_params(MINILM_REPOSITORY)), _load_tokenizer()
    tokens = [tokenizer.encode(sentence).ids for sentence in sentences]
    lengths = np.array([len(sequence) for sequence in tokens])
    embeddings = np.empty((len(tokens), MINILM_WIDTH), np.float32)
    embed_batch = jax.jit(lambda params, x: encode_tokens(params, x, MINILM_HEAD_COUNT).mean(1))
    for length in np.unique(lengths):
        indices = np.flatnonzero(lengths == length)
        batch_count = math.ceil(len(indices) / MINILM_BATCH_SIZE)
        for batch in np.resize(indices, (batch_count, MINILM_BATCH_SIZE)):
            embeddings[batch] = embed_batch(params, np.array([tokens[index] for index in batch]))
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


@dataclasses.dataclass(frozen=True, eq=False)
class MaskedLanguageModel:
    """BERT-Tiny with its prediction head.

    Each input is `SEQUENCE_LENGTH` tokens followed by `MASKED_TOKEN_COUNT` positions. The output
    is the logits at those positions.
    """

    pretrained_params: dict[str, np.ndarray]

    def init(self, key: jax.Array, inputs: jax.Array) -> dict[str, np.ndarray]:
        return self.pretrained_params

    def apply(self, params: Any, inputs: jax.Array) -> jax.Array:
        x = encode_tokens(params, inputs[:, :SEQUENCE_LENGTH], TINY_HEAD_COUNT)
        x = jnp.take_along_axis(x, inputs[:, SEQUENCE_LENGTH:, None], 1)
        x = jax.nn.gelu(_apply_dense(params, "predictions.transform.dense", x))
        x = _apply_layer_norm(params, "predictions.transform", x)
        return x @ params["embeddings.word_embeddings.weight"].T + params["predictions.bias"]


def create_fine_tuning_task(data_dir: Path | None) -> Task:
    """Returns masked language modeling, with the vocabulary restricted to the text's tokens."""
    encoding = _load_tokenizer().encode(
        "[CLS] [SEP] [MASK] " + datasets.shakespeare(data_dir), add_special_tokens=False
    )
    vocabulary, (cls_id, sep_id, mask_id, *ids) = np.unique(encoding.ids, return_inverse=True)
    text_length = SEQUENCE_LENGTH - 2
    tokens = np.reshape(ids[: len(ids) // text_length * text_length], (-1, text_length))
    shuffled_positions = np.random.default_rng(0).random((len(tokens), text_length)).argsort(1)
    masked_positions = 1 + shuffled_positions[:, :MASKED_TOKEN_COUNT]
    tokens = np.pad(tokens, [(0, 0), (1, 1)], constant_values=(cls_id, sep_id))
    targets = np.take_along_axis(tokens, masked_positions, 1)
    np.put_along_axis(tokens, masked_positions, mask_id, 1)

    params = _load_params(TINY_REPOSITORY)
    for name, indices in {
        "embeddings.word_embeddings.weight": vocabulary,
        "predictions.bias": vocabulary,
        "embeddings.position_embeddings.weight": np.arange(SEQUENCE_LENGTH),
    }.items():
        params[name] = params[name][indices]
    splits = split_validation(np.hstack([tokens, masked_positions]), targets, len(tokens) // 10)
    return Task(MaskedLanguageModel(params), *splits, batch_size=32)


def _apply_dense(params: Any, name: str, x: jax.Array) -> jax.Array:
    return x @ params[f"{name}.kernel"] + params[f"{name}.bias"]


def _apply_layer_norm(params: Any, name: str, x: jax.Array) -> jax.Array:
    x = jax.nn.standardize(x, epsilon=1e-12)
    return x * params[f"{name}.LayerNorm.weight"] + params[f"{name}.LayerNorm.bias"]


def _load_tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(TOKENIZER_REPOSITORY).compile()


def _load_params(repository: str) -> dict[str, np.ndarray]:
    """Returns the pretrained parameters, with dense kernels transposed to Flax's layout."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    params = {}
    for name, array in load_file(hf_hub_download(repository, "model.safetensors")).items():
        name = name.removeprefix("bert.").removeprefix("cls.")
        if name.startswith(("embeddings", "encoder", "predictions")) and "decoder" not in name:
            is_kernel = array.ndim == 2 and not name.startswith("embeddings")
            params[name.replace("weight", "kernel") if is_kernel else name] = (
                array.T if is_kernel else array
            )
    return params
