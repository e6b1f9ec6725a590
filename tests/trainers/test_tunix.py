"""Tunix's own trainers and models, with and without the patch."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from support import exhaustive
from tunix.common import configs
from tunix.generate import sampler
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen3 import model as qwen3
from tunix.rl import common, rl_cluster
from tunix.rl.grpo import grpo_learner
from tunix.rl.rollout import base_rollout, vanilla_rollout
from tunix.sft import peft_trainer, utils
from tunix.sft.dpo import dpo_trainer

import jax_ops
from jax_ops.compat import tunix as adapter

CLASSES, PAD, END = 96, 0, 2
SIZES = {"num_layers": 1, "embed_dim": 16, "hidden_dim": 32, "num_heads": 2, "head_dim": 8}
SIZES |= {"num_kv_heads": 2}
ROTARY = {"vocab_size": CLASSES, "rope_theta": 10_000, "norm_eps": 1e-6}


def gemma2_config():
    norms = {"use_post_attn_norm": True, "use_post_ffw_norm": True}
    kinds = (gemma.AttentionType.GLOBAL,)
    return gemma.ModelConfig(
        num_embed=CLASSES, final_logit_softcap=3.0, attention_types=kinds, **norms, **SIZES
    )


MODELS = {
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig(**SIZES, **ROTARY)),
    "qwen3 tied": (qwen3.Qwen3, qwen3.ModelConfig(**SIZES, **ROTARY, use_tied_embedding=True)),
    "llama3": (llama3.Llama3, llama3.ModelConfig(**SIZES, **ROTARY)),
    "llama3 tied": (llama3.Llama3, llama3.ModelConfig(**SIZES, **ROTARY, weight_tying=True)),
    "gemma2": (gemma.Gemma, gemma2_config()),
    "gemma3": (
        gemma3.Gemma3,
        gemma3.ModelConfig(
            num_embed=CLASSES, sliding_window_size=4, param_dtype=jnp.float32, **SIZES
        ),
    ),
}


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    adapter.unpatch()


def mesh_of(shape):
    return Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), ("fsdp", "tp"))


def build(name, mesh, seed=0, lora=False, kind=None):
    """With weights that are large enough for the head and its adapter to matter."""
    own_kind, config = MODELS[name]
    with mesh:
        model = nnx.eval_shape(lambda: (kind or own_kind)(config, rngs=nnx.Rngs(0)))
    rng, state = np.random.default_rng(seed), nnx.state(model)

    def randomized(state):
        specs = nnx.get_partition_spec(state)
        return jax.tree.map(
            lambda x, spec: jax.device_put(
                rng.normal(0, 0.4, x.shape).astype(x.dtype), NamedSharding(mesh, spec)
            ),
            state,
            specs,
        )

    nnx.update(model, randomized(state))
    if lora:
        provider = qwix.LoraProvider(module_path=".*lm_head|.*up_proj", rank=4, alpha=6.0)
        with mesh:
            model = qwix.apply_lora_to_model(
                model, provider, rngs=nnx.Rngs(0), **model.get_model_input()
            )
        adapters = nnx.state(model, nnx.LoRAParam)
        assert "lm_head" in adapters
        nnx.update(model, randomized(adapters))
    return model


def tokens_of(rng, length, left=False):
    """Four sequences of different lengths, padded on the right or the left."""
    tokens = rng.integers(END + 1, CLASSES, (4, length), np.int32)
    tokens[np.arange(length) >= rng.integers(2, length + 1, (4, 1))] = PAD
    return tokens[:, ::-1].copy() if left else tokens


def record_of(trainer):
    """Every metric that the trainer logged, at each step, and the trained weights."""
    logged = {
        (prefix, str(mode), name): np.array(values, float)
        for prefix, modes in trainer.metrics_logger._metrics.items()
        for mode, metrics in modes.items()
        for name, values in metrics.items()
        if not any(word in name for word in ("time", "sec", "tflops"))
    }
    assert max(len(x) for (_, _, name), x in logged.items() if name == "loss") >= 3
    return logged, jax.tree.leaves(nnx.state(trainer.model, nnx.Param))


def assert_same_runs(train, fused_heads):
    stock = train()
    assert not fused_heads
    adapter.patch()
    patched = train()
    assert fused_heads
    for (path, got), want in zip(
        jax.tree.leaves_with_path(patched), jax.tree.leaves(stock), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, err_msg=str(path))


def model_inputs(batch):
    is_token = batch.input_tokens != PAD
    return {
        "input_tokens": batch.input_tokens,
        "input_mask": batch.input_mask,
        "positions": utils.build_positions_from_mask(is_token),
        "attention_mask": utils.make_causal_attn_mask(is_token),
    }


def fine_tuner(model, accumulation=1):
    config = peft_trainer.TrainingConfig(
        eval_every_n_steps=3, gradient_accumulation_steps=accumulation
    )
    trainer = peft_trainer.PeftTrainer(model, optax.sgd(0.1), config)
    return trainer.with_gen_model_input_fn(model_inputs)


def fine_tune(trainer, mesh, evaluates=False):
    rng = np.random.default_rng(0)
    batches = [
        peft_trainer.TrainingInput(tokens, (tokens != PAD) & (rng.random(tokens.shape) < 0.7))
        for tokens in (
            tokens_of(rng, 9) for _ in range(3 * trainer.config.gradient_accumulation_steps)
        )
    ]
    with mesh:
        trainer.train(batches, batches[:2] if evaluates else None)
    return record_of(trainer)


@pytest.mark.parametrize(
    ("name", "shape", "lora", "accumulation"),
    [
        ("qwen3", (2, 2), True, 2),
        ("qwen3 tied", (1, 1), False, 2),
        ("llama3", (1, 1), True, 1),
        ("llama3 tied", (2, 2), False, 1),
        ("gemma2", (2, 2), False, 1),
        ("gemma3", (1, 1), False, 1),
        exhaustive("qwen3", (1, 1), False, 1),
        exhaustive("llama3", (4, 1), False, 2),
        exhaustive("gemma3", (2, 2), False, 2),
    ],
    ids=str,
)
def test_fine_tuning(name, shape, lora, accumulation, fused_heads):
    def train():
        trainer = fine_tuner(build(name, mesh := mesh_of(shape), lora=lora), accumulation)
        return fine_tune(trainer, mesh, evaluates=name == "gemma3")

    assert_same_runs(train, fused_heads)


@pytest.mark.parametrize(
    ("algorithm", "name", "shape"), [("dpo", "gemma2", (2, 2)), ("orpo", "qwen3", (1, 1))], ids=str
)
def test_preference_training(algorithm, name, shape, fused_heads):
    def train():
        mesh, rng = mesh_of(shape), np.random.default_rng(0)
        config = dpo_trainer.DPOTrainingConfig(eval_every_n_steps=9, algorithm=algorithm)
        reference = build(name, mesh, seed=1) if algorithm == "dpo" else None
        trainer = dpo_trainer.DPOTrainer(build(name, mesh), reference, optax.sgd(0.05), config)
        batches = []
        for _ in range(3):
            parts = tokens_of(rng, 4, left=True), tokens_of(rng, 6), tokens_of(rng, 6)
            batches.append(dpo_trainer.TrainingInput(*(y for x in parts for y in (x, x != PAD))))
        with mesh:
            trainer.train(batches)
        return record_of(trainer)

    assert_same_runs(train, fused_heads)


class FixedRollouts(vanilla_rollout.VanillaRollout):
    """Only the sampled tokens are replaced."""

    def __init__(self, rollout_actor, tokenizer, mesh, rollout_config):
        self.rng, self.actor = np.random.default_rng(0), rollout_actor

    def generate(self, prompts, rollout_config, **_):
        tokens = [
            row[row != PAD] for row in tokens_of(self.rng, rollout_config.max_tokens_to_generate)
        ]
        texts = [" ".join(map(str, row)) for row in tokens]
        log_probs = [np.full(len(row), -np.log(CLASSES), np.float32) for row in tokens]
        prompts = tokens_of(self.rng, 4, left=True)
        return base_rollout.RolloutOutput(texts, None, tokens, prompts, log_probs)

    def update_params(self, params, filter_types=None):
        pass

    def pad_id(self):
        return PAD

    def eos_id(self):
        return END

    def model(self):
        return self.actor


@pytest.mark.parametrize(
    ("name", "shape", "chunk_size"),
    [("qwen3 tied", (2, 2), 0), exhaustive("gemma2", (1, 1), 4)],
    ids=str,
)
def test_grpo(name, shape, chunk_size, fused_heads):
    def train():
        mesh = mesh_of(shape)
        roles = rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT
        cluster = configs.ClusterConfig(
            role_to_mesh=dict.fromkeys(roles, mesh),
            rollout_engine=FixedRollouts,
            training_config=configs.RLTrainingConfig(
                actor_optimizer=optax.sgd(0.1),
                eval_every_n_steps=9,
                max_steps=4,
                compute_logps_chunk_size=chunk_size,
            ),
            rollout_config=base_rollout.RolloutConfig(
                max_tokens_to_generate=7, max_prompt_length=4, return_logprobs=True, temperature=0.7
            ),
        )
        tokenizer = types.SimpleNamespace(
            encode=None, decode=None, bos_id=lambda: 1, eos_id=lambda: END, pad_id=lambda: PAD
        )
        engine = rl_cluster.RLEngine(
            actor=build(name, mesh),
            reference=build(name, mesh, seed=1),
            tokenizer=tokenizer,
            cluster_config=cluster,
        )
        learner = grpo_learner.GRPOLearner(
            engine,
            grpo_learner.GRPOConfig(num_generations=2, num_iterations=2, beta=0.1),
            lambda prompts, completions, **_: [float(len(text)) for text in completions],
        )
        with mesh:
            learner.train([{"prompts": np.array(["a", "b"])}] * 2)
        return record_of(engine.actor_trainer)

    assert_same_runs(train, fused_heads)


@pytest.mark.parametrize("kind", ["top k", "packed", "token mask", "padding is the end token"])
def test_the_options_of_per_token_log_probs(kind, fused_heads):
    rng, model = np.random.default_rng(0), build("qwen3", mesh_of((1, 1)))
    prompts, completions = tokens_of(rng, 4, left=True), tokens_of(rng, 7)
    counted, options = completions != PAD, {"eos_id": END}
    if kind == "top k":
        options["topk_token_ids"] = rng.integers(-1, CLASSES, (4, 7, 3))
    elif kind == "packed":
        prompts, first = prompts[:, :0], np.arange(7) < 2
        options["segment_ids"] = np.where(first, 1, 2) * counted
        options["segment_positions"] = np.tile(
            np.where(first, np.arange(7), np.arange(7) - 2), (4, 1)
        )
        counted[:, 0] = False
    elif kind == "token mask":
        counted = np.tile(np.arange(7) < 6, (4, 1))
        options["token_mask"] = np.concatenate([prompts != PAD, counted], 1)
    else:
        options["eos_id"], counted = (
            PAD,
            np.asarray(common.make_completion_mask(completions, PAD), bool),
        )

    def run():
        results = common.compute_per_token_logps(
            *nnx.split(model),
            prompts,
            completions,
            PAD,
            return_entropy=True,
            temperature=0.7,
            **options,
        )
        return [np.asarray(x)[counted] for x in jax.tree.leaves(results)]

    assert_same_runs(run, fused_heads)


class WithRelu(qwen3.Qwen3):
    def compute_final_logits(self, x):
        return jax.nn.relu(super().compute_final_logits(x))


def test_a_head_that_cannot_be_fused_warns_once_and_runs_the_stock_code(fallbacks):
    model = build("qwen3", mesh_of((1, 1)), kind=WithRelu)
    tokens = jnp.asarray(tokens_of(np.random.default_rng(0), 6))
    inputs = model_inputs(peft_trainer.TrainingInput(tokens, tokens != PAD))
    positions, attention = inputs["positions"], inputs["attention_mask"]

    def run():
        return (
            nnx.jit(peft_trainer._default_loss_fn)(model, **inputs).primary_loss.compute(),
            dpo_trainer.compute_logps(model, tokens, positions, attention, 3, tokens[:, 3:] != PAD),
            common.compute_per_token_logps(
                *nnx.split(model), tokens[:, :2], tokens[:, 2:], PAD, END, chunk_size=2
            ),
        )

    stock = run()
    adapter.patch()
    jax.tree.map(np.testing.assert_array_equal, run(), stock)
    (message,) = fallbacks()
    assert "relu" in message and "test_tunix.py" in message


@pytest.mark.parametrize("shape", [(2, 2), exhaustive((1, 1))], ids=str)
def test_the_sampler_draws_with_jax_ops(shape, monkeypatch):
    calls, sample, mesh = [], jax_ops.sample, mesh_of(shape)
    monkeypatch.setattr(jax_ops, "sample", lambda *xs, **o: calls.append(o) or sample(*xs, **o))
    tokenizer = types.SimpleNamespace(
        encode=lambda text, **_: [int(word) for word in text.split()],
        decode=str,
        bos_id=lambda: 1,
        eos_id=lambda: END,
        pad_id=lambda: PAD,
    )
    cache = sampler.CacheConfig(cache_size=16, num_layers=1, num_kv_heads=2, head_dim=8)
    generate = sampler.Sampler(build("gemma2", mesh), tokenizer, cache)
    adapter.patch()
    options = {"temperature": 0.7, "top_k": 3, "top_p": 0.99, "forbidden_tokens": [PAD, END]}
    with mesh:
        out = generate(["5 6", "7 8 9"] * 2, 6, return_logits=True, return_logprobs=True, **options)
    logits, tokens = np.stack(out.logits), np.stack(out.tokens)[..., None]
    logits[..., [PAD, END]] = -np.inf
    ranks = (logits > np.take_along_axis(logits, tokens, -1)).sum(-1)
    assert calls and set(ranks.ravel().tolist()) == {0, 1, 2}
    expected = np.take_along_axis(jax.nn.log_softmax(logits / 0.7), tokens, -1)[..., 0]
    np.testing.assert_allclose(np.stack(out.logprobs), expected, 1e-4)


def test_the_sampler_keeps_greedy_ties_and_valid_tokens():
    adapter.patch()
    logits, key = jnp.zeros((9, 1, 5)).at[0].set(np.nan), jax.random.key(0)
    assert not sampler.sample_top_p(logits[1:], key, 1.0, 1.0, 1)[0].any()
    tokens, log_probs = sampler.sample_top_p(logits, key, 1.0, 1.5, 0, return_logprobs=True)
    assert tokens[0] == 0 and tokens.any() and np.isnan(log_probs).tolist() == [True] + [False] * 8


def test_patch_and_unpatch_reach_trainers_that_exist():
    model, own_loss = build("qwen3", mesh_of((1, 1))), lambda model, **_: 0.0

    def attributes():
        """A module gains `__warningregistry__` at its first warning."""
        owners = peft_trainer, peft_trainer.PeftTrainer, dpo_trainer, common, sampler
        return [dict(vars(x), __warningregistry__=None) for x in owners]

    originals = attributes()
    stock, before, custom = (
        peft_trainer._default_loss_fn,
        fine_tuner(model),
        fine_tuner(model).with_loss_fn(own_loss),
    )
    adapter.patch()
    adapter.patch()
    after = fine_tuner(model)
    assert before.loss_fn is after.eval_loss_fn is peft_trainer._default_loss_fn is not stock
    assert custom.loss_fn is own_loss
    adapter.unpatch()
    assert before.loss_fn is after.loss_fn is after.eval_loss_fn is stock
    assert originals == attributes()


def test_another_release_is_refused(monkeypatch):
    stock = peft_trainer._default_loss_fn
    monkeypatch.setattr(common, "selective_log_softmax", lambda logits, ids: logits)
    with pytest.raises(RuntimeError, match=r"selective_log_softmax differs.*0\.1\.8"):
        adapter.patch()
    assert peft_trainer._default_loss_fn is stock
