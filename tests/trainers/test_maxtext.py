"""The change to MaxText's `loss_fn` from docs/recipes.md, applied to the installed package."""

import inspect
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train
from maxtext.utils import model_creation_utils

RECIPES = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
SETTINGS = {
    "run_name": "test",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "log_config": False,
    "attention": "dot_product",
    "dtype": "float32",
    "base_num_decoder_layers": 2,
    "base_emb_dim": 32,
    "base_mlp_dim": 32,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 16,
    "vocab_size": 128,
    "max_target_length": 16,
    "max_prefill_predict_length": 8,
    "per_device_batch_size": 1,
    "dropout_rate": 0.1,
    "z_loss_multiplier": 0.01,
}


def changed_loss_fn():
    source = inspect.getsource(train.loss_fn)
    diff = re.search(r"```diff\n(.*?)```", RECIPES, re.DOTALL)[1]
    for hunk in re.split(r"(?m)^@@.*\n", diff)[1:]:
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    exec("import jax_ops.compat.nnx\n" + source, names := dict(vars(train)))
    return names["loss_fn"]


@pytest.mark.parametrize(
    "settings",
    [
        {"logits_via_embedding": True, "final_logits_soft_cap": 3.0, "ici_tensor_parallelism": 2},
        {"logits_via_embedding": False},
        {"logits_via_embedding": False, "shard_mode": "explicit", "decoder_block": "llama2"},
    ],
    ids=["tied", "untied", "explicit axes"],
)
def test_the_recipe_gives_maxtexts_loss_and_gradients(settings, fused_heads, tmp_path):
    base = Path(pyconfig.__file__).with_name("base.yml")
    config = pyconfig.initialize(
        ["", str(base)], base_output_directory=str(tmp_path), **SETTINGS | settings
    )
    model = model_creation_utils.from_pretrained(config)
    model = model[0] if isinstance(model, tuple) else model
    rng = np.random.default_rng(0)
    inputs, targets = rng.integers(0, 128, (2, 4, 16), np.int32)
    data = {"inputs": inputs, "targets": targets, "inputs_position": np.tile(np.arange(16), (4, 1))}
    data |= {"inputs_segmentation": np.ones_like(inputs), "targets_segmentation": targets % 3}

    def run(loss_fn):
        @nnx.jit
        def step(model, data):
            (loss, aux), gradients = nnx.value_and_grad(loss_fn, has_aux=True)(
                model, config, data, None, None
            )
            return loss, aux["z_loss"], aux["xent_sum"], gradients

        own = nnx.clone(model)
        with jax.set_mesh(model.mesh), nnx.logical_axis_rules(config.logical_axis_rules):
            # The second step has other dropout masks, if the first one's state was kept.
            return jax.tree.leaves([step(own, data) for _ in range(2)])

    for got, want in zip(run(changed_loss_fn()), run(train.loss_fn), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)
    assert fused_heads
