"""The peers in PyTorch. Each function gives callables by name, or none if PyTorch is missing."""

import functools
from collections.abc import Callable
from typing import Any

from measure import installed, on_gpu

if installed("torch"):
    import torch
    import torch.nn.functional as F

    torch.set_float32_matmul_precision("high")  # This is TensorFloat-32, as JAX's default is.
if installed("torchaudio"):
    import torchaudio.functional as audio

Peers = dict[str, Callable[..., Any]]
_JSD_BETAS = {"forward_kl": 0.0, "jsd": 0.5, "reverse_kl": 1.0}


def _optional(peers: Callable[..., Peers]) -> Callable[..., Peers]:
    return functools.wraps(peers)(lambda *args: peers(*args) if installed("torch") else {})


def _with_gradient(loss: Callable[..., Any], count: int = 1) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        inputs = [x.detach().requires_grad_() for x in args[:count]]
        return torch.autograd.grad(loss(*inputs, *args[count:]), inputs)

    return run


def _compiled(f: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()
    return torch.compile(f, dynamic=False)


def _has_liger() -> bool:
    return on_gpu() and installed("liger_kernel")


def _as_tables() -> Callable[[Any], Any]:
    """Gives each kernel in Liger's layout, [K, H], made once."""
    return functools.cache(lambda kernel: kernel.T.contiguous())


@_optional
def dropout() -> Peers:
    return {"PyTorch": lambda key, x: F.dropout(x, 0.1)}


@_optional
def sigmoid() -> Peers:
    def loss(x: Any, y: Any) -> Any:
        return F.binary_cross_entropy_with_logits(x.float(), y.float())

    return {"torch.compile": _with_gradient(_compiled(loss))} if on_gpu() else {}


@_optional
def softmax(smoothing: float) -> Peers:
    def loss(x: Any, y: Any) -> Any:
        return F.cross_entropy(x.float(), y.long(), label_smoothing=smoothing)

    peers = {"torch.compile": _with_gradient(_compiled(loss))} if on_gpu() else {}
    if _has_liger():
        from liger_kernel.transformers import LigerCrossEntropyLoss

        # It overwrites the logits with their gradient, so it runs last.
        liger = LigerCrossEntropyLoss(label_smoothing=smoothing)
        peers["Liger"] = _with_gradient(lambda x, y: liger(x, y.long()))
    return peers


@_optional
def linear(gradients: int, softcap: float | None, smoothing: float) -> Peers:
    """The mean loss, with the gradients of the first few arguments."""

    def loss(hidden: Any, kernel: Any, y: Any) -> Any:
        x = (hidden @ kernel.to(hidden.dtype)).float()
        x = softcap * torch.tanh(x / softcap) if softcap else x
        return F.cross_entropy(x, y.long(), label_smoothing=smoothing)

    def run(f: Callable[..., Any]) -> Callable[..., Any]:
        return _with_gradient(f, gradients) if gradients else f

    peers = {"torch.compile": run(_compiled(loss))} if on_gpu() else {}
    if _has_liger():
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        own_layout = _as_tables()

        def liger(chunk_mem_const: int, hidden: Any, kernel: Any, y: Any) -> Any:
            def f(hidden: Any, table: Any, y: Any) -> Any:
                return liger_fused_linear_cross_entropy(
                    hidden,
                    table.to(hidden.dtype),
                    y,
                    softcap=softcap,
                    label_smoothing=smoothing,
                    chunk_mem_const=chunk_mem_const,
                )

            return run(f)(hidden, own_layout(kernel), y.long())

        # From its default to a single chunk.
        for setting in 1, 4, 8, 16, 32, 64, 128:
            peers[f"Liger ({setting})"] = functools.partial(liger, setting)
    return peers


@_optional
def linear_log_probs(gradient: bool, temperature: float, bonus: float) -> Peers:
    # On Hopper, Liger's kernel is written in NVIDIA's CuTe DSL.
    if not (_has_liger() and installed("cutlass")):
        return {}
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import (
        LigerFusedLinearScaledCrossEntropyFunction as Fused,
    )

    def liger(tiles: int, hidden: Any, kernel: Any, ids: Any) -> Any:
        def both(hidden: Any, table: Any) -> Any:
            return Fused.apply(hidden, table, ids.long(), temperature, -100, tiles, True)

        def objective(hidden: Any, table: Any) -> Any:
            losses, entropy = both(hidden, table)
            return losses.sum() + bonus * entropy.sum()

        return (_with_gradient(objective, 2) if gradient else both)(hidden, own_layout(kernel))

    own_layout = _as_tables()
    return {f"Liger ({tiles})": functools.partial(liger, tiles) for tiles in (1, 2, 4)}


@_optional
def distillation(divergence: str) -> Peers:
    if not _has_liger():
        return {}
    from liger_kernel.transformers.functional import liger_jsd

    def loss(*logits: Any) -> Any:
        beta = _JSD_BETAS[divergence]
        return liger_jsd(*(x.log_softmax(-1, dtype=torch.float32) for x in logits), beta=beta)

    return {"Liger": _with_gradient(loss)}


@_optional
def linear_distillation(divergence: str) -> Peers:
    """Liger has a Triton kernel, and a compiled loop with a choice of chunks."""
    if not _has_liger():
        return {}
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    def peer(f: Callable[..., Any]) -> Callable[..., Any]:
        run = _with_gradient(f, 2)
        return lambda x, w, y, v: run(x, own_layout(w), y, own_layout(v))

    def chunked(size: int, *arrays: Any) -> Any:
        labels = torch.zeros(len(arrays[0]), dtype=torch.long, device=arrays[0].device)
        return LigerFusedLinearJSDLoss(0.0, 1.0, beta=beta, chunk_size=size)(*arrays, labels)

    own_layout, beta = _as_tables(), _JSD_BETAS[divergence]
    peers = {"Liger (Triton)": peer(functools.partial(liger_fused_linear_jsd, jsd_beta=beta))}
    return peers | {f"Liger ({n})": peer(functools.partial(chunked, n)) for n in (1024, 2048, 4096)}


@_optional
def ctc() -> Peers:
    # cuDNN is chosen for concatenated int32 labels and lengths on the host.
    on_host = functools.cache(lambda x: x.cpu().flatten())

    def loss(cudnn: bool, x: Any, frames: Any, labels: Any, counts: Any) -> Any:
        targets = on_host(labels) if cudnn else labels.long()
        log_p = x.float().log_softmax(-1).transpose(0, 1)
        return F.ctc_loss(log_p, targets, on_host(frames), on_host(counts), reduction="sum")

    peers = {"PyTorch": _with_gradient(functools.partial(loss, False))}
    if on_gpu():
        peers["cuDNN"] = _with_gradient(functools.partial(loss, True))
    return peers


@_optional
def ctc_align() -> Peers:
    def align(x: Any, _: Any, labels: Any, __: Any) -> Any:
        # It takes one example at a time.
        examples = zip(x.float().log_softmax(-1), labels, strict=True)
        return [audio.forced_align(log_p[None], transcript[None]) for log_p, transcript in examples]

    return {"torchaudio": align} if installed("torchaudio") else {}


@_optional
def transducer() -> Peers:
    def loss(x: Any, frames: Any, labels: Any, counts: Any) -> Any:
        return audio.rnnt_loss(x, labels, frames, counts, blank=0, reduction="sum")

    return {"torchaudio": _with_gradient(loss)} if installed("torchaudio") else {}
