"""A wrapped model in the hands of Trainer, PEFT, Accelerate, Lightning and diffusers."""

import copy
import json
from contextlib import nullcontext

import pytest

from tests.support.checks import need_module

for library in ("torch", "transformers", "accelerate", "peft", "lightning", "diffusers"):
    need_module(library)

import accelerate
import diffusers
import lightning
import peft
import torch
import transformers
from torch.utils.data import DataLoader

import remat_opt.torch as rt
from tests.support.ranks import QUICK, VOCABULARY, recomputes, tiny_llama, trainer_for, weights
from tests.support.recipes import RECIPES, check_recipe
from tests.support.torch_checks import Stack, assert_identical, batch, gradients
from tests.support.torch_models import peak_of

pytestmark = [
    pytest.mark.usefixtures("seeded_torch", "fresh_accelerate"),
    pytest.mark.filterwarnings("error::remat_opt.BudgetWarning"),
]


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings for the whole process."""
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def wrap(model):
    return rt.wrap(model, "60%", **QUICK)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))


def contents(folder):
    """Of what describes a saved model. PEFT lists its target modules in the order of a set."""
    found = {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}
    for path in folder.glob("*config.json"):
        found[path.name] = config = json.loads(path.read_text())
        config.get("target_modules", []).sort()
    return found | {"names": sorted(path.name for path in folder.iterdir())}


def outcome(model, folder, checkpoint=None):
    trainer = trainer_for(model, folder)
    trainer.train(checkpoint and str(checkpoint))
    trainer.save_model(str(folder / "final"))
    prompt = torch.arange(3, 11)[None]
    generated = model.eval().generate(input_ids=prompt, max_new_tokens=4)
    return weights(model), trainer.evaluate()["eval_loss"], generated


@pytest.mark.parametrize(
    ("plain", "planned"),
    [
        pytest.param(lambda model: model, wrap, id="full"),
        pytest.param(with_lora, lambda model: wrap(with_lora(model)), id="wrap outside PEFT"),
        pytest.param(with_lora, lambda model: with_lora(wrap(model)), id="PEFT outside wrap"),
    ],
)
def test_trainer_trains_evaluates_saves_resumes_and_generates(plain, planned, tmp_path):
    eager, ours = tmp_path / "eager", tmp_path / "ours"
    expected = outcome(plain(tiny_llama()), eager)
    model = planned(tiny_llama())
    assert_identical(outcome(model, ours), expected)
    assert recomputes(model)
    for name in ("checkpoint-2", "final"):
        assert contents(ours / name) == contents(eager / name)

    resumed = planned(tiny_llama())
    assert_identical(
        outcome(resumed, tmp_path / "resumed", ours / "checkpoint-2"),
        outcome(plain(tiny_llama()), tmp_path / "eager resumed", eager / "checkpoint-2"),
    )
    assert recomputes(resumed)

    if plain is with_lora:
        loaded = peft.PeftModel.from_pretrained(tiny_llama(), ours / "final")
    else:
        loaded = transformers.LlamaForCausalLM.from_pretrained(ours / "final")
    assert_identical(weights(loaded), expected[0])


@pytest.mark.parametrize(
    ("adapted", "budget"), [(lambda model: model, "6MiB"), (with_lora, "6MiB")], ids=["full", "LoRA"]
)
def test_trainer_with_paged_state_gives_the_plain_weights_and_files(adapted, budget, tmp_path):
    """The weights take 6.6 MiB."""
    eager, ours = tmp_path / "eager", tmp_path / "ours"
    for name, checkpoint in (("first", None), ("resumed", "first/checkpoint-2")):
        expected = outcome(adapted(tiny_llama(8, 128)), eager / name, checkpoint and eager / checkpoint)
        model = rt.wrap(adapted(tiny_llama(8, 128)), budget, split=False, **QUICK)
        assert_identical(outcome(model, ours / name, checkpoint and ours / checkpoint), expected)
        assert rt.report(model).paged_state.read
        for file in (
            x for x in (eager / name / "checkpoint-4").iterdir() if x.suffix in (".pt", ".safetensors")
        ):
            assert (ours / file.relative_to(eager)).read_bytes() == file.read_bytes()


def test_accelerate_casts_the_wrapper_and_leaves_the_model():
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    tokens, model = torch.randint(VOCABULARY, (8, 96)), tiny_llama()
    wrapped, results = wrap(model), []
    for each in (tiny_llama(), wrapped):
        prepared, optimizer = accelerator.prepare(each, torch.optim.AdamW(each.parameters()))
        for _ in range(3):
            output = prepared(input_ids=tokens, labels=tokens)
            accelerator.backward(output.loss)
            optimizer.step()
            optimizer.zero_grad()
        results.append((output.logits, weights(each)))
    assert_identical(*results)
    assert recomputes(wrapped)

    reference = tiny_llama()
    reference.load_state_dict(model.state_dict())
    full_precision = reference(tokens).logits
    assert "forward" not in vars(model)
    assert_identical(model(tokens).logits, full_precision)
    assert not torch.equal(prepared(tokens).logits, full_precision)
    assert accelerator.unwrap_model(prepared, keep_fp32_wrapper=False) is wrapped
    assert_identical(wrapped(input_ids=tokens, labels=tokens).logits, full_precision)
    assert recomputes(wrapped)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("name", ["SFT", "DPO with LoRA", "GRPO", "a VAE"])
def test_a_librarys_own_recipe_gives_the_same_weights_within_the_budget(name, tmp_path):
    for library in RECIPES[name][1].split():
        need_module(library)
    plain, budget, peak = check_recipe(name, tmp_path)
    assert peak <= budget <= plain


class Regression(lightning.LightningModule):
    def __init__(self, rate=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.stack = Stack(lambda _, hidden: torch.dropout(hidden, 0.1, True))

    def training_step(self, rows, batch_idx):
        loss = self.stack(rows)
        self.log("loss", loss)
        return loss

    def validation_step(self, rows):
        self.log("validation loss", self.stack(rows))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def fit(model, folder, epochs, checkpoint=None):
    torch.manual_seed(1)
    rows = DataLoader([batch() for _ in range(4)], batch_size=None)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, rows, rows, ckpt_path=checkpoint)
    return trainer.checkpoint_callback.best_model_path


def test_lightning_fits_saves_and_resumes(tmp_path):
    eager = Regression(rate=0.02)
    wrapped, resumed = wrap(copy.deepcopy(eager)), wrap(Regression())
    theirs, ours = fit(eager, tmp_path / "eager", 1), fit(wrapped, tmp_path / "ours", 1)
    assert recomputes(wrapped)
    assert_identical(weights(wrapped), weights(eager))
    loaded = Regression.load_from_checkpoint(ours, map_location="cpu")
    assert loaded.hparams.rate == 0.02
    assert_identical(weights(loaded), weights(eager))

    fit(eager, tmp_path / "eager", 2, theirs)
    fit(resumed, tmp_path / "ours", 2, ours)
    assert recomputes(resumed)
    assert_identical(weights(resumed), weights(eager))


@pytest.mark.parametrize("library", ["Trainer", "Lightning"])
def test_a_trainer_in_a_block_needs_no_wrapper(library, tmp_path):
    def trained(context):
        torch.manual_seed(0)
        with context:
            model = tiny_llama() if library == "Trainer" else Regression()
            train = (
                trainer_for(model, tmp_path).train
                if library == "Trainer"
                else lambda: fit(model, tmp_path, 1)
            )
            return peak_of(train), weights(model), sum(x.nbytes for x in model.parameters())

    most, expected, own = trained(nullcontext())
    room = 2 * own + (most - 2 * own) * 6 // 10
    peak, found, _ = trained(rt.budget(own + room, **QUICK))
    assert_identical(found, expected)
    assert peak <= room


def test_diffusers_trains_saves_and_loads(tmp_path):
    eager = diffusers.UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        layers_per_block=1,
        norm_num_groups=4,
    )
    wrapped, images = wrap(copy.deepcopy(eager)), torch.randn(4, 3, 32, 32)
    for name, model in {"eager": eager, "ours": wrapped}.items():
        model(images, 5).sample.square().mean().backward()
        model.save_pretrained(tmp_path / name)
        diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(
            tmp_path / f"{name} pipeline"
        )
    assert recomputes(wrapped)
    assert_identical(gradients(wrapped), gradients(eager))
    assert wrapped.config == eager.config
    assert contents(tmp_path / "ours") == contents(tmp_path / "eager")
    loaded = diffusers.UNet2DModel.from_pretrained(tmp_path / "ours")
    assert_identical(weights(loaded), weights(eager))
    pipeline = diffusers.DDPMPipeline.from_pretrained(tmp_path / "ours pipeline")
    assert type(pipeline.unet) is diffusers.UNet2DModel
