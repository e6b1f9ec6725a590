"""The peers in PyTorch. Each function gives callables by name, or none if PyTorch is missing."""

import functools
from collections.abc import Callable
from typing import Any

from measure import installed, on_gpu

if installed("torch"):
    import torch
    import torch.nn.functional as F

Peers = dict[str, Callable[..., Any]]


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

        own_layout = functools.cache(lambda kernel: kernel.T.contiguous())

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
