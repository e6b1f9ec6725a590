"""Makes Tunix's fine-tuning, DPO and GRPO use jax_ops' linear losses, and its sampler `sample`."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from tunix.generate import sampler
from tunix.rl import common
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

import jax_ops
from jax_ops._lazy.requests import UnsupportedHeadError
from jax_ops.compat._fallback import warn_once
from jax_ops.compat.nnx import lazy_logits

__all__ = ["patch", "unpatch"]

_TESTED_RELEASES = "0.1.8"
# These are shortened SHA-256 digests of the source of the functions that this module replaces or
# imitates.
_DIGESTS = {
    (peft_trainer, "_default_loss_fn"): "96ae646e53a0",
    (dpo_trainer, "compute_logps"): "6f3ad84df94c",
    (common, "get_per_token_logps"): "c088a7de4f41",
    (common, "compute_per_token_logps"): "e0ae7100dcd7",
    (common, "compute_chunked_logps"): "147312a2a347",
    (common, "selective_log_softmax"): "116ccbdd079c",
    (common, "compute_entropy_from_logits"): "5b39cc6903d3",
    (common, "model_call_contains"): "e1a9fa1a98e5",
    (sampler, "sample_top_p"): "0f0c5073b645",
}
_ORIGINALS: dict[str, Callable[..., Any]] = {}
_LOSS_ATTRIBUTES = "loss_fn", "eval_loss_fn"


def patch() -> None:
    """Makes Tunix's trainers fuse a model's last projection with their loss.

    That covers the default loss of `PeftTrainer`, DPO and ORPO, and the log-probabilities of the
    policy and the reference model in RL. Masked tokens are skipped. If a model's head cannot be
    fused, there is one warning and Tunix's own code runs. A step that is compiled already stays as
    it is. Calling this again does nothing.

    Tunix's built-in sampler then draws with `jax_ops.sample`, and so gives other tokens for a seed.

    Raises:
      RuntimeError: if this release of Tunix differs in the code that would be replaced.
    """
    if _is_patched():
        return
    for (module, name), digest in _DIGESTS.items():
        if _digest(getattr(module, name, None)) != digest:
            raise RuntimeError(
                f"jax_ops cannot patch this Tunix, because its {module.__name__}.{name} differs "
                f"from that of the tested releases: google-tunix {_TESTED_RELEASES}"
            )
    for (module, name), replacement in _REPLACEMENTS.items():
        _ORIGINALS[name] = getattr(module, name)
        setattr(module, name, replacement)
    for name in _LOSS_ATTRIBUTES:
        setattr(peft_trainer.PeftTrainer, name, _LossAttribute(name))


def unpatch() -> None:
    """Restores Tunix's own code. A step that is compiled already stays as it is."""
    if not _is_patched():
        return
    for module, name in _REPLACEMENTS:
        setattr(module, name, _ORIGINALS[name])
    for name in _LOSS_ATTRIBUTES:
        delattr(peft_trainer.PeftTrainer, name)


def _is_patched() -> bool:
    return _LOSS_ATTRIBUTES[0] in vars(peft_trainer.PeftTrainer)


def _digest(function: Any) -> str | None:
    try:
        return hashlib.sha256(inspect.getsource(function).encode()).hexdigest()[:12]
    except (OSError, TypeError):
        return None


class _LossAttribute:
    """A descriptor that swaps a trainer's default loss for the fused one when it is read.

    A trainer stores its loss when it is constructed, which may be before `patch` or `unpatch`.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type) -> Any:
        if trainer is None:
            return self
        loss = vars(trainer)[self.name]
        return _fine_tuning_loss if loss is _ORIGINALS["_default_loss_fn"] else loss

    def __set__(self, trainer: Any, loss: Any) -> None:
        vars(trainer)[self.name] = (
            _ORIGINALS["_default_loss_fn"] if loss is _fine_tuning_loss else loss
        )


def _with_fallback_to(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that runs Tunix's function `name` if a model's head cannot be fused."""

    def decorate(fused: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fused)
        def function(*args: Any, **kwargs: Any) -> Any:
            try:
                return fused(*args, **kwargs)
            except UnsupportedHeadError as error:
                warn_once("Tunix", str(error))
            return _ORIGINALS[name](*args, **kwargs)

        return function

    return decorate


def _logits(
    model: nnx.Module, *args: Any, images: Array | None, **kwargs: Any
) -> jax_ops.LazyLogits:
    # Not every model has an argument for images.
    kwargs |= {} if images is None else {"images": images}
    return lazy_logits(model, *args, has_aux=True, **kwargs)[0]


def _log_probs(logits: jax_ops.LazyLogits, ids: Array, mask: Array, **options: Any) -> Any:
    """Calls `jax_ops.log_probs`, but like Tunix reads NaN and -inf logits as -1e9."""
    classes = logits.shape[-1]
    ids = jnp.where(ids < 0, ids + classes, ids)
    results = jax_ops.log_probs(logits, ids, mask=mask, ignore_index=None, **options)
    log_probs, *entropy = jax.tree.leaves(results)
    log_probs = jnp.nan_to_num(log_probs, nan=0, neginf=-1e9)
    return (log_probs, jnp.nan_to_num(entropy[0], nan=np.log(classes))) if entropy else log_probs


@_with_fallback_to("_default_loss_fn")
def _fine_tuning_loss(
    model: nnx.Module,
    input_tokens: Array,
    input_mask: Array,
    positions: Array,
    attention_mask: Array,
    images: Array | None = None,
) -> Any:
    logits = _logits(model, input_tokens, positions, None, attention_mask, images=images)[:, :-1]
    targets, mask = input_tokens[:, 1:], input_mask[:, 1:]
    # Tunix's one-hot labels give no loss for a token outside the vocabulary.
    weights = jnp.where((targets >= 0) & (targets < logits.shape[-1]), mask, jnp.zeros_like(mask))
    total = jax_ops.softmax_cross_entropy(logits, targets, weights=weights, reduction="sum")
    # Gradient accumulation needs the sum and the count apart.
    loss = utils.WeightedMetric(total, jnp.sum(mask), eps=1e-8)
    return utils.LossOutput(primary_loss=loss, aux_metrics={})


@nnx.jit(static_argnames=("logits_to_keep", "enable_prompt_loss_orpo"))
@_with_fallback_to("compute_logps")
def _preference_log_probs(
    model: nnx.Module,
    input_ids: Array,
    positions: Array,
    attention_mask: Array,
    logits_to_keep: int,
    completion_mask: Array,
    images: Array | None = None,
    enable_prompt_loss_orpo: bool = False,
    full_mask: Any = None,
) -> tuple[Array, Array, Array | None]:
    """Returns summed log-probabilities of chosen answers, rejected ones, and chosen sequences.

    The third result includes the prompts, and is None without `enable_prompt_loss_orpo`.
    """
    logits = _logits(
        model,
        input_ids,
        images=images,
        positions=positions,
        attention_mask=attention_mask,
        cache=None,
    )
    masks = [completion_mask, *([full_mask[:, 1:]] if enable_prompt_loss_orpo else [])]
    length = masks[-1].shape[-1] if enable_prompt_loss_orpo else logits_to_keep
    masks = [jnp.pad(mask, [(0, 0), (length - mask.shape[-1], 0)]) for mask in masks]
    counted = (masks[0] != 0) | (masks[-1] != 0)
    log_probs = _log_probs(logits[:, -length - 1 : -1], input_ids[:, -length:], counted)
    sums, pairs = [(log_probs * mask).sum(-1) for mask in masks], len(input_ids) // 2
    return sums[0][:pairs], sums[0][pairs:], sums[1][:pairs] if enable_prompt_loss_orpo else None


class _LazyModel(nnx.Module):
    """Sends Tunix down its path for chunked logits, with lazy logits in place of hidden states.

    Tunix then prepares the model's inputs and the results itself, and calls `_chunked_log_probs`.
    """

    def __init__(self, model: nnx.Module, is_token: Array) -> None:
        self.model, self.is_token = model, is_token

    @property
    def transformer(self) -> nnx.Module:
        """Tunix looks here for the arguments that a model takes."""
        return getattr(self.model, "transformer", self.model)

    def __call__(self, *args: Any, skip_lm_head: bool, **kwargs: Any) -> Any:
        return lazy_logits(self.model, *args, has_aux=True, **kwargs)

    def compute_final_logits(self, logits: jax_ops.LazyLogits) -> Array:
        return logits.materialize()


@functools.partial(
    jax.jit,
    static_argnames=(
        "pad_id",
        "eos_id",
        "stop_gradient",
        "return_entropy",
        "temperature",
        "chunk_size",
    ),
)
@_with_fallback_to("compute_per_token_logps")
def _per_token_log_probs(
    graphdef: Any,
    state: Any,
    prompt_tokens: Array,
    completion_tokens: Array,
    pad_id: int,
    eos_id: int,
    images: Array | None = None,
    stop_gradient: bool = True,
    return_entropy: bool = False,
    segment_ids: Array | None = None,
    segment_positions: Array | None = None,
    temperature: float = 1.0,
    chunk_size: int = 0,
    routed_experts: Array | None = None,
    token_mask: Array | None = None,
    topk_token_ids: Array | None = None,
) -> Any:
    marks = token_mask if segment_ids is None else segment_ids
    is_token = completion_tokens != pad_id if marks is None else marks != 0
    return _ORIGINALS["compute_per_token_logps"](
        *nnx.split(_LazyModel(nnx.merge(graphdef, state), is_token)),
        prompt_tokens,
        completion_tokens,
        pad_id,
        eos_id,
        images=images,
        stop_gradient=stop_gradient,
        return_entropy=return_entropy,
        segment_ids=segment_ids,
        segment_positions=segment_positions,
        temperature=temperature,
        chunk_size=1,
        routed_experts=routed_experts,
        token_mask=token_mask,
        topk_token_ids=topk_token_ids,
    )


def _chunked_log_probs(
    model: nnx.Module,
    hidden_states: Any,
    target_ids: Array,
    temperature: float,
    chunk_size: int,
    return_entropy: bool,
) -> Any:
    if not isinstance(model, _LazyModel):
        return _ORIGINALS["compute_chunked_logps"](
            model, hidden_states, target_ids, temperature, chunk_size, return_entropy
        )
    # The loss's mask is not known here, so only the padding at a sequence's end is skipped. The
    # first padding token stays, because it is the end-of-sequence token if the two share an id.
    is_token = model.is_token[:, -target_ids.shape[1] :]
    positions = jnp.arange(is_token.shape[1])
    lengths = jnp.where(is_token, positions + 1, 0).max(-1, keepdims=True)
    return _log_probs(
        hidden_states,
        target_ids,
        positions <= lengths,
        temperature=temperature or 1.0,
        return_entropy=return_entropy,
    )


def _sample_top_p(
    logits: Array,
    key: Array,
    temperature: float,
    top_p: float,
    top_k: int | None,
    return_logprobs: bool = False,
) -> tuple[Array, Array | None]:
    # Tunix refuses such a temperature. Its top k of 1 decodes greedily, where ours would keep ties.
    if temperature <= 0 or top_k == 1:
        return _ORIGINALS["sample_top_p"](logits, key, temperature, top_p, top_k, return_logprobs)
    options: dict = {"temperature": temperature, "top_k": top_k, "top_p": min(top_p, 1.0)}
    drawn = jax_ops.sample(key, logits[:, -1], return_aux=bool(return_logprobs), **options)
    ids, log_probs = (drawn[0], drawn[1].log_probs) if return_logprobs else (drawn, None)
    # Tunix's tokenizer needs a valid token even for a row of NaN.
    return jnp.maximum(ids, 0), log_probs


_REPLACEMENTS = {
    (sampler, "sample_top_p"): _sample_top_p,
    (peft_trainer, "_default_loss_fn"): _fine_tuning_loss,
    (dpo_trainer, "compute_logps"): _preference_log_probs,
    (common, "compute_per_token_logps"): _per_token_log_probs,
    (common, "compute_chunked_logps"): _chunked_log_probs,
}
