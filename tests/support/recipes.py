"""Training as libraries do it by default. A recipe takes a function that wraps the model, and a folder.

It returns the model as it was given back, and a function that trains it.
"""

import gc
import random
from functools import partial

import torch
import transformers

from tests.support.torch_models import peak_of

WORDS = 256
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def decoder(layers=4, width=64):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=layers, **sizes, **tokens)
    )


def tokenizer():
    import tokenizers

    words = ["<pad>", "<end>", "<start>", *(f"t{n}" for n in range(3, WORDS))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "bos_token": "<start>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def texts(**lengths):
    import datasets

    datasets.disable_progress_bars()
    chance = random.Random(0)
    say = lambda count: "".join(f"t{chance.randrange(3, WORDS)} " for _ in range(count))  # noqa: E731
    return datasets.Dataset.from_list([{name: say(n) for name, n in lengths.items()} for _ in range(32)])


def _prepared(model, trainer):
    trainer.remove_callback(transformers.PrinterCallback)
    return model, trainer.train


def trl_recipe(kind, has_lora, wrap, folder, build=decoder, steps=3, length=120):
    import peft
    import trl

    options, more = {"max_steps": steps, "per_device_train_batch_size": 4, "learning_rate": 1e-3}, {}
    if kind == "SFT":
        data = texts(text=length)
    elif kind == "DPO":
        data, more = texts(prompt=16, chosen=44, rejected=44), {} if has_lora else {"ref_model": build()}
    else:
        data, options = texts(prompt=90), options | {"num_generations": 4, "max_completion_length": 24}
        more = {"reward_funcs": lambda completions, **_: [float(x.count("7")) for x in completions]}
    model = wrap(build())
    trainer = getattr(trl, f"{kind}Trainer")(
        model=model,
        args=getattr(trl, f"{kind}Config")(str(folder), **options, **QUIET),
        train_dataset=data,
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(target_modules="all-linear") if has_lora else None,
        **more,
    )
    return _prepared(model, trainer)


def qlora(wrap, folder):
    import peft

    decoder(width=128).save_pretrained(folder / "base")
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "base", quantization_config=four_bits, device_map="cpu"
    )
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05)
    model = wrap(peft.get_peft_model(peft.prepare_model_for_kbit_training(base), adapters))
    data = [{"input_ids": x, "labels": x} for x in torch.randint(3, WORDS, (16, 128))]
    options = transformers.TrainingArguments(str(folder), max_steps=3, per_device_train_batch_size=4, **QUIET)
    return _prepared(model, transformers.Trainer(model, options, train_dataset=data))


def vae(wrap, folder):
    import diffusers

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = wrap(diffusers.AutoencoderKL(block_out_channels=[8, 16], norm_num_groups=4, **blocks))
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for _ in range(3):
            images = torch.randn(8, 3, 32, 32)
            posterior = model.encode(images).latent_dist
            error = (model.decode(posterior.sample()).sample - images).abs().mean()
            (error + 1e-6 * posterior.kl().mean()).backward()
            optimizer.step(), optimizer.zero_grad()

    return model, train


def sentences(wrap, folder):
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4, "num_hidden_layers": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=WORDS, **sizes)).save_pretrained(
        folder / "base"
    )
    tokenizer().save_pretrained(folder / "base")
    model = wrap(library.SentenceTransformer(str(folder / "base"), device="cpu"))
    options = library.SentenceTransformerTrainingArguments(str(folder), max_steps=3, **QUIET)
    loss = losses.MultipleNegativesRankingLoss(model)
    data = texts(anchor=60, positive=90)
    return _prepared(model, library.SentenceTransformerTrainer(model, options, data, loss=loss))


# Each with the libraries that it needs, and its share of the plain run's memory. TRL and QLoRA checkpoint.
RECIPES = {
    f"{kind}{' with LoRA' * has_lora}": (partial(trl_recipe, kind, has_lora), "trl datasets peft", 1.0)
    for kind in ("SFT", "DPO", "GRPO")
    for has_lora in (False, True)
} | {
    "QLoRA": (qlora, "peft bitsandbytes", 1.0),
    "a VAE": (vae, "diffusers", 0.5),
    "sentence-transformers": (sentences, "sentence_transformers datasets", 0.5),
}


def measured(recipe, wrap, folder):
    """The trained model, its own bytes, and the most that training adds to them."""
    model, train = recipe(wrap, folder)
    gc.collect()
    torch.manual_seed(1)
    return model, sum(x.nbytes for x in (*model.parameters(), *model.buffers())), peak_of(train)


def check_recipe(name, folder):
    """Returns the plain run's peak, the budget and the wrapped run's peak."""
    import remat_opt.torch as rt

    recipe, _, share = RECIPES[name]
    plain, own, most = measured(recipe, lambda model: model, folder)
    budget = own + int(share * most)
    wrapped, _, peak = measured(recipe, partial(rt.wrap, budget=budget), folder)
    torch.testing.assert_close([*wrapped.parameters()], [*plain.parameters()], rtol=0, atol=0)
    assert wrapped.plan is not None
    assert own + peak <= budget
    return own + most, budget, own + peak
