"""Keras's own `fit` and `evaluate`, with and without the patch, on KerasHub's and small models."""

import subprocess
import sys

import jax
import keras
import keras_hub
import numpy as np
import pytest
from keras_hub import models

from jax_ops.compat.keras import Sampler, patch

CLASSES, LENGTH = 50, 8
RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(0, CLASSES, (2, 12, LENGTH), np.int32)
# A third of the labels repeat the token, so that the accuracy is not just 0.
LABELS = np.where(RNG.random(LABELS.shape) < 0.3, TOKENS, LABELS)
IS_TOKEN = np.arange(LENGTH) < RNG.integers(3, LENGTH + 1, (12, 1))
WEIGHTS = (IS_TOKEN * RNG.integers(0, 3, IS_TOKEN.shape)).astype(np.float32)
SIZES = {"vocabulary_size": CLASSES, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 32}
SIZES |= {"dropout": 0.2}
GROUPED = {"num_query_heads": 2, "num_key_value_heads": 1}
Loss = keras.losses.SparseCategoricalCrossentropy

HUB = {
    "gpt2": lambda: models.GPT2CausalLM(
        models.GPT2Backbone(**SIZES, num_heads=2, max_sequence_length=LENGTH), preprocessor=None
    ),
    "gemma2": lambda: models.GemmaCausalLM(
        models.GemmaBackbone(**SIZES, **GROUPED, head_dim=8, final_logit_soft_cap=3.0),
        preprocessor=None,
    ),
    "llama": lambda: models.Llama3CausalLM(
        models.Llama3Backbone(**SIZES, **GROUPED), preprocessor=None
    ),
    "bert": lambda: models.BertMaskedLM(
        models.BertBackbone(**SIZES, num_heads=2, max_sequence_length=LENGTH), preprocessor=None
    ),
}


def run(build, is_patched, x, y, weights, **options):
    """Trains for six steps. Gives all the metrics, and all the variables but the metrics' own."""
    keras.utils.set_random_seed(0)
    model = build()
    model = patch(model) if is_patched else model
    model.compile(
        optimizer=options.pop("optimizer", lambda: keras.optimizers.SGD(0.5))(), **options
    )
    history = model.fit(
        x, y, sample_weight=weights, batch_size=4, epochs=2, shuffle=False, verbose=0
    )
    held_out = model.evaluate(
        x, y, sample_weight=weights, batch_size=4, verbose=0, return_dict=True
    )
    variables = model.trainable_variables + model.non_trainable_variables
    return history.history, held_out, [np.asarray(v.value) for v in variables]


def assert_same_runs(build, *data, options=dict, tolerance=1e-4):
    stock, patched = (run(build, is_patched, *data, **options()) for is_patched in (False, True))
    for (path, got), want in zip(
        jax.tree.leaves_with_path(patched), jax.tree.leaves(stock), strict=True
    ):
        np.testing.assert_allclose(
            got, want, rtol=tolerance, atol=tolerance / 10, err_msg=str(path)
        )
    return stock


@pytest.mark.parametrize("name", HUB)
def test_keras_hub_models_with_their_default_loss_and_accuracy(name, fused_heads):
    x, y, weights = {"token_ids": TOKENS, "padding_mask": IS_TOKEN}, LABELS, WEIGHTS
    if name == "bert":
        x |= {"segment_ids": 0 * TOKENS, "mask_positions": np.tile(np.int32([0, 2, 5]), (12, 1))}
        y, weights = y[:, [0, 2, 5]], weights[:, [0, 2, 5]]
    history, *_ = assert_same_runs(HUB[name], x, y, weights)
    assert fused_heads == [(4, y.shape[1], CLASSES)] * 2
    assert max(history["sparse_categorical_accuracy"]) > 0


def small(
    mask_zero=False, activation=None, dtype=None, wrap=lambda x: x, lora=False, kind=keras.Model
):
    def build():
        tokens = keras.Input((LENGTH,), dtype="int32")
        x = keras.layers.Embedding(CLASSES, 8, "normal", mask_zero=mask_zero, dtype=dtype)(tokens)
        x = keras.layers.Dropout(0.2, dtype=dtype)(keras.layers.BatchNormalization(dtype=dtype)(x))
        head = keras.layers.Dense(CLASSES, activation, kernel_regularizer="l2", dtype=dtype)
        model = kind(tokens, wrap(head(x)), name="small")
        if lora:
            head.enable_lora(2)
        return model

    return build


SPARSE = np.where(IS_TOKEN, TOKENS, 0) // 4
CASES = {
    "a mask and weights": (
        small(mask_zero=True),
        (SPARSE, LABELS // 4, WEIGHTS),
        lambda: {"loss": Loss(True), "metrics": ["accuracy"], "weighted_metrics": ["acc"]},
    ),
    "an ignored class that can be predicted": (
        small(),
        (SPARSE, SPARSE, None),
        lambda: {"loss": Loss(True, ignore_class=3), "metrics": ["accuracy"], "loss_weights": 0.5},
    ),
    "float labels with a last axis, and weights for examples": (
        small(lora=True),
        (TOKENS, np.where(IS_TOKEN, LABELS, -1.0)[..., None], WEIGHTS[:, :1] + 1),
        lambda: {"loss": Loss(True, ignore_class=-1, reduction="mean_with_sample_weight")},
    ),
    "a dict, a sum, a loss scale and labels that are no class": (
        small(wrap=lambda x: {"logits": x}),
        (TOKENS, {"logits": np.where(IS_TOKEN, LABELS, -100)}, {"logits": WEIGHTS / 50 + 0.01}),
        lambda: {
            "loss": Loss(True, reduction="sum"),
            "weighted_metrics": {"logits": ["sparse_categorical_accuracy"]},
            "optimizer": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5)),
            "steps_per_execution": 3,
        },
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_options_of_keras(name, fused_heads):
    build, data, options = CASES[name]
    assert_same_runs(build, *data, options=options)
    assert len(fused_heads) == 2


def test_mixed_precision(fused_heads):
    assert_same_runs(
        small(dtype="mixed_bfloat16"),
        TOKENS,
        LABELS,
        WEIGHTS,
        options=lambda: {"loss": Loss(True)},
        tolerance=5e-2,
    )
    assert fused_heads


def test_data_parallel_training(fused_heads):
    build, data, options = CASES["a mask and weights"]
    with keras.distribution.DataParallel().scope():
        assert_same_runs(build, *data, options=options)
    assert fused_heads


class WithOwnLoss(keras.Model):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return keras.ops.mean(y_pred**2)


def with_a_new_option():
    """Keras 3.16 adds `label_smoothing` in this way."""
    loss = Loss(True)
    stock, loss._fn_kwargs["gain"] = loss.fn, 2
    loss.fn = lambda *args, gain, **kwargs: gain * stock(*args, **kwargs)
    return {"loss": loss}


@pytest.mark.parametrize(
    ("cause", "build", "options"),
    [
        ("relu", small(activation="relu"), lambda: {"loss": Loss(True)}),
        ("from_logits", small(activation="softmax"), lambda: {"loss": Loss()}),
        (
            "perplexity",
            small(),
            lambda: {"loss": Loss(True), "metrics": [keras_hub.metrics.Perplexity(True)]},
        ),
        ("the option gain", small(), with_a_new_option),
        ("its own compute_loss", small(kind=WithOwnLoss), dict),
    ],
)
def test_what_cannot_be_fused_warns_once_and_runs_the_stock_code(cause, build, options, fallbacks):
    assert_same_runs(build, TOKENS, LABELS, None, options=options, tolerance=0)
    (message,) = fallbacks()
    assert cause in message


def test_a_model_that_has_trained_keeps_its_predictions_and_saved_files(tmp_path, fused_heads):
    model = small()()
    model.compile("sgd", Loss(True))
    model.fit(TOKENS, LABELS, verbose=0)
    assert patch(patch(model)) is model
    model.fit(TOKENS, LABELS, verbose=0)
    assert len(fused_heads) == 1
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(*(x.predict(TOKENS, verbose=0) for x in (model, loaded)))
    loaded.evaluate(TOKENS, LABELS, verbose=0)
    assert len(fused_heads) == 1


def generate(model, sampler):
    model.compile(sampler=sampler)
    prompts = {
        "token_ids": TOKENS,
        "padding_mask": np.zeros_like(IS_TOKEN) | (np.arange(LENGTH) < 2),
    }
    return lambda: np.asarray(model.generate(prompts, stop_token_ids=None)["token_ids"])


def test_the_sampler_draws_from_the_kept_classes_and_follows_its_seed():
    model, sampler = HUB["gpt2"](), Sampler(temperature=0.7, top_k=3, top_p=0.99, seed=1)
    run = generate(model, sampler)
    tokens = run()
    logits = model({"token_ids": tokens, "padding_mask": np.ones_like(IS_TOKEN)})[:, 1:-1]
    ranks = (logits > np.take_along_axis(logits, tokens[:, 2:, None], -1)).sum(-1)
    assert (tokens[:, :2] == TOKENS[:, :2]).all() and set(ranks.ravel().tolist()) == {0, 1, 2}
    assert (run() != tokens).any()
    restored = keras_hub.samplers.deserialize(keras_hub.samplers.serialize(sampler))
    np.testing.assert_array_equal(generate(model, restored)(), tokens)
    with pytest.raises(ValueError, match=r"top_p must be in \[0, 1\]"):
        Sampler(top_p=95)


@pytest.mark.exhaustive
def test_the_sampler_is_greedy_at_a_temperature_of_zero():
    model = HUB["gemma2"]()
    np.testing.assert_array_equal(generate(model, Sampler(0))(), generate(model, "greedy")())


def test_only_a_model_can_be_patched():
    with pytest.raises(TypeError, match=r"model must be a keras\.Model"):
        patch(keras.layers.Dense(1))


def test_importing_jax_ops_imports_no_trainer():
    program = "import sys, jax_ops.compat; assert not {'keras', 'tunix', 'flax'} & {*sys.modules}"
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
